// What the page writes. All of it goes into textContent, never into markup.

export const $ = (id) => document.getElementById(id);

export const [POSSIBLE, STRONG] = [0.2, 0.8];

/** Confidence is no probability, so it is given in words. Null if the model has none. */
export function strength({ confidence }) {
  if (typeof confidence !== "number") return null;
  return confidence >= STRONG ? "strong" : confidence >= POSSIBLE ? "possible" : "unlikely";
}

export function clock(seconds) {
  const whole = Math.floor(seconds + 1e-3);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

/** A camera's URL stays whole, since its last part says too little. */
export function nameAndFolder(video) {
  const cut = video.includes("://") ? -1 : video.lastIndexOf("/");
  return [video.slice(cut + 1), video.slice(0, cut + 1)];
}

/** In the viewer's time zone, as the date filter is. Only a camera's clock is exact enough for the time of day. */
export function recorded({ start_utc: camera, recorded_utc: file }) {
  if (camera) return new Date(camera).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  return file ? new Date(file).toLocaleDateString(undefined, { dateStyle: "medium" }) : "";
}

export const counted = (count, thing) =>
  `${count.toLocaleString("en")} ${thing}${count === 1 ? "" : thing.endsWith("ch") ? "es" : "s"}`;

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function on(target, name, action) {
  target.addEventListener(name, (event) => {
    event.preventDefault();
    action(event);
  });
}
