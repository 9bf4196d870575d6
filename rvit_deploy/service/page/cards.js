// The list of hits or of videos.

import { renewSession, videoUrl } from "./api.js";
import { $, clock, element, nameAndFolder, recorded, strength } from "./text.js";

/** With `namesake`, another video in the list has the same name and folder. */
export function card(item, namesake, onChoose) {
  const made = $("card").content.firstElementChild.cloneNode(true);
  const part = (name) => made.querySelector(`.${name}`);
  const isHit = "score" in item;
  const [start, end] = [item.start_seconds, item.end_seconds];
  const [name, folder] = nameAndFolder(item.video);
  part("name").textContent = name;
  part("hit").title = item.video;
  part("span").textContent = isHit ? `${clock(start)} – ${clock(end)}` : clock(end - start);
  const id = namesake && item.video_id.replace(/^([0-9a-f]{6})[0-9a-f]{26}$/, "$1");
  part("where").textContent = [id, item.video_stream && `Stream ${item.video_stream}`, folder, recorded(item)].filter(Boolean).join(" · ");
  if (strength(item)) {
    made.classList.add(strength(item));
    part("match").textContent = `${strength(item).replace(/./, (first) => first.toUpperCase())} match`;
  }
  const picture = made.querySelector("img");
  const without = (why) => {
    picture.remove();
    part("absent").textContent = why;
  };
  if (item.playable) {
    const seconds = item.best_seconds ?? start + Math.min(3, (end - start) / 10);
    showFrame(picture, item, seconds, () => without("No thumbnail"));
  } else {
    without(item.missing ? "File is missing" : "No recording");
  }
  part("hit").addEventListener("click", (event) => event.detail < 2 && onChoose(item));
  return made;
}

/** It is tried twice, since the cookie runs out while a computer sleeps. */
export function showFrame(picture, video, seconds, onFailure) {
  const load = () => (picture.src = videoUrl(video, "thumbnail", { time_seconds: seconds }));
  picture.onerror = () => {
    picture.onerror = onFailure;
    renewSession().then(load, onFailure);
  };
  load();
}

export const placeholders = (count) => Array.from({ length: count }, () => element("li", "", "placeholder"));

/** The arrow keys move between the cards as they lie. */
export function moveByArrows(list, above) {
  list.addEventListener("keydown", (event) => {
    const cards = [...list.querySelectorAll(".hit")];
    const columns = getComputedStyle(list).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    const place = cards.indexOf(document.activeElement) + step;
    (place < 0 ? above : cards[place])?.focus();
    event.preventDefault();
  });
}
