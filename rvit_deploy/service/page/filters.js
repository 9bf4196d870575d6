// The filters: between their fields, the page's address, and the service's parameters.

import { json } from "./api.js";
import { $ } from "./text.js";

const FIELDS = ["name", "folder", "tag", "from", "to"];
const field = (name) => $("filters").elements.namedItem(name);

export const chosenFilters = () => Object.fromEntries([...new FormData($("filters"))].filter(([, value]) => value.trim()));

export function showFilters(url) {
  for (const name of FIELDS) {
    const [input, value] = [field(name), url.get(name) ?? ""];
    if (input.options && ![...input.options].some((each) => each.value === value)) input.add(new Option(value, value));
    input.value = value;
  }
  const count = Object.keys(chosenFilters()).length;
  $("filter-count").textContent = count || "";
  $("clear").hidden = !count;
}

export async function loadFilters(signal) {
  const { folders, tags } = await json("v1/library/filters", { signal });
  const pairs = Object.entries(tags).flatMap(([name, values]) => values.map((value) => `${name}=${value}`));
  for (const [name, values] of [["folder", folders], ["tag", pairs]]) {
    const select = field(name);
    select.replaceChildren(select.options[0], ...values.map((value) => new Option(value, value)));
    select.parentElement.hidden = !values.length && !new URLSearchParams(location.search).has(name);
  }
  showFilters(new URLSearchParams(location.search));
}

/** The days are the viewer's own, and both are included. */
export function asParameters({ name, folder, tag, from, to }) {
  const midnight = (day, later) => {
    const date = new Date(`${day}T00:00`);
    date.setDate(date.getDate() + later);
    return date.toJSON();
  };
  const [key, ...value] = tag?.split("=") ?? [];
  const all = { name, folder, tags: tag && { [key]: value.join("=") }, after: from && midnight(from, 0), before: to && midnight(to, 1) };
  return Object.fromEntries(Object.entries(all).filter(([, each]) => each));
}

/** For a form or a URL, which take the tags as JSON. */
export const asFields = (parameters) =>
  Object.entries(parameters).map(([name, value]) => [name, name === "tags" ? JSON.stringify(value) : value]);
