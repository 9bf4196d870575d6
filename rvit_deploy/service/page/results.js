// The list under the search box: the library's videos, or a search's hits, a page at a time.

import { json, keyOf, renewSession, server } from "./api.js";
import { card, placeholders, showFrame } from "./cards.js";
import { asFields, asParameters, chosenFilters } from "./filters.js";
import { findPicture } from "./pictures.js";
import { $, clock, counted, element, strength } from "./text.js";

const A_PAGE = 24;

export class Results {
  items = [];
  curves = {};
  #loading = new AbortController();
  #onChoose;
  #onChange;

  constructor(onChoose, onChange) {
    [this.#onChoose, this.#onChange] = [onChoose, onChange];
    server.addEventListener("waiting", ({ detail: { signal, starting } }) => {
      if (signal === this.#loading.signal) $("advice").textContent = `The server is ${starting ? "starting" : "busy"}. This will go on by itself.`;
    });
  }

  clear() {
    this.#loading.abort();
    [this.items, this.curves] = [[], {}];
    for (const id of ["hits", "warnings"]) $(id).replaceChildren();
    URL.revokeObjectURL($("sought").src);
    $("sought").hidden = true;
    $("results").setAttribute("aria-busy", false);
    say("");
    offer(null);
  }

  /** What the page's address asks for. */
  show(url) {
    this.clear();
    const [text, like, file] = [url.get("q")?.trim(), url.get("like"), findPicture(url.get("picture"))];
    const filters = asParameters(chosenFilters());
    if (text) {
      this.#search({ query: text, ...filters }, `“${text}”`);
    } else if (like) {
      const seconds = Math.max(0, +url.get("t") || 0);
      this.#search({ like: { video_id: like, video_stream: +url.get("of") || null, time_seconds: seconds }, ...filters }, `this frame, at ${clock(seconds)}`);
    } else if (file) {
      this.#search({ file, ...filters }, `the picture ${file.name}`);
    } else if (url.has("picture")) {
      say("This search was by a picture", "A link cannot hold one. Choose the picture again to repeat the search.");
    } else {
      this.#listVideos(filters);
    }
  }

  /** Runs one request in place of any before it. */
  async #load(title, work) {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    const first = !this.items.length;
    const asked = document.activeElement === $("more");
    if (first) {
      say(title);
      $("hits").replaceChildren(...placeholders(8));
    }
    offer(null);
    $("results").setAttribute("aria-busy", true);
    try {
      await renewSession();
      const before = this.items.length;
      await work(signal);
      if (asked) $("hits").children[before]?.firstChild.focus();
    } catch (error) {
      if (signal.aborted) return;
      this.#loading.abort();
      if (!this.items.length) $("hits").replaceChildren();
      say("That did not work", error.message, true);
      offer("Try again", () => this.#load(title, work));
    }
    $("results").setAttribute("aria-busy", false);
  }

  #listVideos(filters, offset = 0) {
    this.#load("Loading the library…", async (signal) => {
      const query = new URLSearchParams(asFields({ ...filters, offset, limit: A_PAGE }));
      const { videos, total } = await json(`v1/library/videos?${query}`, { signal });
      this.#add(videos);
      if (total) say(counted(total, "video"), "Describe what can be seen, as in “a dog runs on a beach”.");
      else sayEmpty();
      if (offset + A_PAGE < total) offer("Show more", () => this.#listVideos(filters, offset + A_PAGE));
    });
  }

  #search(query, label, offset = 0) {
    this.#load(`Searching for ${label}…`, async (signal) => {
      if (!offset) showSought(query);
      // One more than is shown tells whether there are more, and how good they are.
      let [url, body] = ["v1/library/search", { ...query, offset, top: A_PAGE + 1, curves: true }];
      if (query.file) {
        const form = new FormData();
        for (const field of asFields(body)) form.append(...field);
        [url, body] = [`${url}/image`, form];
      }
      const { moments, warnings, curves } = await json(url, { body, signal });
      const next = moments[A_PAGE];
      this.curves = { ...this.curves, ...curves };
      this.#add(moments.slice(0, A_PAGE));
      $("warnings").replaceChildren(...warnings.map((warning) => element("li", warning)));
      sayFound(this.items, next, label);
      if (next) offer("Show more", () => this.#search(query, label, offset + A_PAGE));
    });
  }

  /** The library may have changed since the page before, which then comes again in part. */
  #add(items) {
    if (!this.items.length) $("hits").replaceChildren();
    const same = (one, other) => keyOf(one) === keyOf(other) && one.start_seconds === other.start_seconds;
    const added = items.filter((item) => !this.items.some((each) => same(each, item)));
    this.items.push(...added);
    const hasNamesake = (item) => this.items.some((each) => each.video === item.video && each.video_id !== item.video_id);
    $("hits").append(...added.map((item) => card(item, hasNamesake(item), this.#onChoose)));
    this.#onChange();
  }
}

function showSought({ file, like }) {
  const picture = $("sought");
  const hide = () => (picture.hidden = true);
  picture.hidden = !file && !like;
  if (like) showFrame(picture, like, like.time_seconds, hide);
  if (file) Object.assign(picture, { onerror: hide, src: URL.createObjectURL(file) });
}

function sayFound(hits, next, label) {
  if (!hits.length) return sayEmpty();
  const showing = `Showing ${next ? "the closest" : "all"} ${counted(hits.length, "moment")}`;
  if (!strength(hits[0])) return say(`The closest moments to ${label}`, `${showing}. This model cannot tell how well they match.`);
  const found = ["strong", "possible"].map((kind) => [hits.filter((hit) => strength(hit) === kind).length, kind]).filter(([count]) => count);
  if (!found.length) return say(`Nothing found for ${label}`, `${showing}, though none is likely. Try other words for what can be seen.`);
  const words = found.map(([count, kind]) => (kind === found.at(-1)[1] ? counted(count, `${kind} match`) : `${count} ${kind}`));
  say(`${next && strength(next) !== "unlikely" ? "At least " : ""}${words.join(" and ")} for ${label}`, `${showing}.`);
}

function sayEmpty() {
  if (Object.keys(chosenFilters()).length) say("No video passes the filters", "Change or clear them.");
  else say("This library is empty", "Videos show here once they are added.");
}

function say(title, advice = "", failed = false) {
  $("status").textContent = title;
  $("advice").textContent = advice;
  $("advice").className = failed ? "error" : "";
}

function offer(label, action) {
  Object.assign($("more"), { hidden: !label, textContent: label, onclick: action });
}
