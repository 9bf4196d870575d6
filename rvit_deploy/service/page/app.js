// The page's state is its address: ?q=TEXT, ?like=ID&t=SECONDS or ?picture=NAME, then the filters,
// and &v=ID&at=SECONDS&end=SECONDS for the player, which opens whatever the list holds.
// `of` and `stream` name a later film in the file of `like` and of `v`.

import { forgetKey, hasKey, keyOf, server, setKey } from "./api.js";
import { moveByArrows } from "./cards.js";
import { chosenFilters, forgetChoices, loadChoices, showFilters } from "./filters.js";
import { forgetPictures, keepPicture } from "./pictures.js";
import { Player } from "./player.js";
import { Results } from "./results.js";
import { $, on } from "./text.js";

const PLAYER = ["v", "stream", "at", "end"];
const DOUBLE_CLICK_MS = 500;

const player = new Player();
const results = new Results(choose, () => {
  keyIsNew = false;
  loadChoices();
  markChosen();
});
const otherTabs = new BroadcastChannel("rvit-lock");
let listed = null; // the part of the address that the list shows
let keyIsNew = false; // typed, and not yet accepted

const address = () => new URLSearchParams(location.search);
const chosenVideo = () => ({ video_id: address().get("v"), video_stream: +address().get("stream") || null });
const urlOf = (parameters) => `${location.origin}${location.pathname}${String(parameters) && `?${parameters}`}`;

function without(...names) {
  const url = address();
  for (const name of names) url.delete(name);
  return url;
}

function withMoment({ video_id, video_stream, start, end }) {
  const url = without(...PLAYER);
  url.set("v", video_id);
  if (video_stream) url.set("stream", video_stream);
  if (start !== undefined) url.set("at", +start.toFixed(3));
  if (end !== undefined) url.set("end", +end.toFixed(3));
  return url;
}

function go(query) {
  const url = urlOf(new URLSearchParams({ ...query, ...chosenFilters() }));
  history[url === location.href ? "replaceState" : "pushState"](null, "", url);
  listed = null;
  route();
}

function route(play = false) {
  if (!$("unlock").hidden) return;
  const [url, list] = [address(), without(...PLAYER)];
  if (listed !== (listed = String(list))) {
    const text = url.get("q")?.trim() ?? "";
    $("query").value = text;
    document.title = `${text && `${text} – `}Video library`;
    showFilters(url);
    results.show(url);
    scrollTo(0, 0);
  }
  const seconds = (name) => (Number.isFinite(parseFloat(url.get(name))) ? parseFloat(url.get(name)) : undefined);
  const current = $("hits").querySelector("[aria-current=true]");
  $("main").classList.toggle("playing", url.has("v"));
  if (url.has("v")) {
    player.open({ ...chosenVideo(), start: seconds("at"), end: seconds("end") }, play);
    $("player").scrollIntoView({ block: "nearest" });
  } else {
    player.close();
    current?.focus();
  }
  markChosen();
}

/** The player is one step in the history, so Back closes it. */
function choose(item) {
  const moment = "score" in item ? { start: item.start_seconds, end: item.end_seconds } : {};
  const url = urlOf(withMoment({ ...item, ...moment }));
  if (address().has("v")) history.replaceState(history.state, "", url);
  else history.pushState({ overList: true }, "", url);
  holdStill();
  route(true);
  $("timeline").focus({ preventScroll: true });
}

function closePlayer() {
  if ($("player").hidden) return;
  player.close();
  holdStill();
  if (history.state?.overList) return history.back();
  history.replaceState(null, "", urlOf(without(...PLAYER)));
  route();
}

/** The cards move, so the second half of a double click would land on something else. */
function holdStill() {
  $("main").classList.add("moving");
  setTimeout(() => $("main").classList.remove("moving"), DOUBLE_CLICK_MS);
}

function markChosen() {
  const url = address();
  const own = results.items.filter((item) => keyOf(item) === keyOf(chosenVideo()));
  const chosen = own.find((item) => !("score" in item) || Math.abs(item.start_seconds - url.get("at")) < 0.01);
  $("hits").querySelectorAll(".hit").forEach((each, place) => each.setAttribute("aria-current", results.items[place] === chosen));
  player.mark(results.curves[keyOf(chosenVideo())], own.filter((item) => "score" in item));
}

function lock(why = "") {
  forgetKey();
  forgetChoices();
  results.clear();
  player.close();
  showLock(true);
  $("wrong-key").textContent = why;
  $("key").focus();
}

function showLock(locked) {
  $("unlock").hidden = !locked;
  $("main").hidden = $("search").hidden = $("filter-bar").hidden = locked;
  $("lock").hidden = !hasKey();
}

function searchPicture(event, file) {
  if (!file) return;
  event.preventDefault();
  if ($("unlock").hidden) go({ picture: keepPicture(file) });
}

/** Documents put a picture of the copied text beside it, and file managers the name of a copied picture. */
function paste(event) {
  const [file] = event.clipboardData.files;
  const text = event.clipboardData.getData("text/plain").trim();
  if (!text || (file && text.endsWith(file.name))) return searchPicture(event, file);
  if (!(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    $("query").value = text.replace(/\s+/g, " ").slice(0, $("query").maxLength);
    $("query").focus();
  }
}

async function copyLink() {
  const url = withMoment(player.moment);
  url.delete("picture");
  try {
    await navigator.clipboard.writeText(urlOf(url));
    player.tell("The link is copied.");
  } catch {
    prompt("Copy this link:", urlOf(url)); // a page has no clipboard over plain HTTP
  }
}

function filter() {
  const [text, others] = [$("query").value.trim(), ["like", "of", "t", "picture"]];
  go(text ? { q: text } : Object.fromEntries([...address()].filter(([name]) => others.includes(name))));
}

on($("search"), "submit", () => {
  go($("query").value.trim() ? { q: $("query").value.trim() } : {});
  if (matchMedia("(pointer: coarse)").matches) $("query").blur(); // or the keyboard would cover the hits
});
on($("filters"), "submit", () => {});
on($("filters"), "change", ({ target }) => target.validity.valid && filter()); // a year is typed digit by digit
on($("clear"), "click", () => {
  $("filters").reset();
  filter();
});
on($("show-filters"), "click", () => $("show-filters").setAttribute("aria-expanded", $("filter-bar").classList.toggle("open")));
on($("home"), "click", () => {
  $("filters").reset();
  go({});
});
on($("close"), "click", closePlayer);
on($("copy"), "click", copyLink);
on($("by-picture"), "click", () => $("picture").click());
on($("similar"), "click", () => {
  const { video_id, video_stream } = player.moment;
  go({ like: video_id, ...(video_stream && { of: video_stream }), t: player.seconds.toFixed(2) });
  $("status").focus();
});
on($("unlock"), "submit", () => {
  setKey($("key").value.trim());
  [$("key").value, listed, keyIsNew] = ["", null, true];
  showLock(false);
  route();
  $("query").focus();
});
on($("lock"), "click", () => {
  otherTabs.postMessage("lock");
  otherTabs.dispatchEvent(new Event("message"));
});
on(otherTabs, "message", () => {
  forgetPictures();
  lock();
});
on(server, "refused", () => lock(!hasKey() ? "" : keyIsNew ? "That key is wrong." : "The key has changed."));
on($("picture"), "change", (event) => {
  searchPicture(event, $("picture").files[0]);
  $("picture").value = "";
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => searchPicture(event, event.dataTransfer.files[0]));
document.addEventListener("paste", paste);
document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input, select");
  if (event.key === "/" && !typing) {
    $("query").focus();
    $("query").select();
  } else if (event.key === "Escape" && !typing) closePlayer();
  else if (event.key === "ArrowDown" && event.target === $("query")) $("hits").querySelector(".hit")?.focus();
  else return;
  event.preventDefault();
});
addEventListener("popstate", () => route());
moveByArrows($("hits"), $("query"));

history.scrollRestoration = "manual";
showLock(false);
route();
if (!location.search) $("query").focus();
