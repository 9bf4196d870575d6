// The filters: between their fields, the page's address, and the service's parameters.

import { json } from "./api.js";
import { $ } from "./text.js";

const FIELDS = ["name", "folder", "tag", "from", "to"];
const FRESH_MS = 30_000;
const field = (name) => $("filters").elements.namedItem(name);

export const chosenFilters = () => Object.fromEntries([...new FormData($("filters"))].filter(([, value]) => value.trim()));

function fill(input, value) {
  if (input.options) {
    if (![...input.options].some((each) => each.value === value)) input.add(new Option(value, value));
    input.parentElement.hidden = input.length === 1;
  }
  if (input.value !== value) input.value = value; // or a date that is being typed would lose its place
}

export function showFilters(url) {
  for (const name of FIELDS) fill(field(name), url.get(name) ?? "");
  const count = Object.keys(chosenFilters()).length;
  $("filter-count").textContent = count || "";
  $("clear").hidden = !count;
}

let loadedAt = -Infinity;

/** The server reads its whole catalog for them, so they are asked for seldom. */
export async function loadChoices() {
  if (Date.now() - loadedAt < FRESH_MS) return;
  loadedAt = Date.now();
  const choices = await json("v1/library/filters").catch(() => null);
  if (choices) showChoices(choices);
  else loadedAt = -Infinity;
}

export function forgetChoices() {
  loadedAt = -Infinity;
  showChoices({ folders: [], tags: {} });
}

function showChoices({ folders, tags }) {
  // The first "=" ends a tag's key, so one within the key is escaped.
  const pair = (key, value) => new Option(`${key}=${value}`, `${key.replace(/[%=]/g, encodeURIComponent)}=${value}`);
  const pairs = Object.entries(tags).flatMap(([key, values]) => values.map((value) => pair(key, value)));
  for (const [name, options] of [["folder", folders.map((each) => new Option(each, each))], ["tag", pairs]]) {
    const select = field(name);
    const chosen = select.value;
    select.replaceChildren(select.options[0], ...options);
    fill(select, chosen);
  }
}

/** The days are the viewer's own, and both are included. */
export function asParameters({ name, folder, tag, from, to }) {
  const midnight = (day, later) => {
    const date = new Date(`${day}T00:00`);
    date.setDate(date.getDate() + later);
    return date.toJSON();
  };
  const [key, ...value] = tag?.split("=") ?? [];
  const tags = tag && { [key.replace(/%25|%3D/g, decodeURIComponent)]: value.join("=") };
  const all = { name, folder, tags, after: from && midnight(from, 0), before: to && midnight(to, 1) };
  return Object.fromEntries(Object.entries(all).filter(([, each]) => each));
}

/** For a form or a URL, which take the tags as JSON. */
export const asFields = (parameters) =>
  Object.entries(parameters).map(([name, value]) => [name, name === "tags" ? JSON.stringify(value) : value]);
