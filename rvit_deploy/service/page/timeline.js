// The player's timeline: a slider that is drawn as the video's match to the query.

import { $, STRONG, clock } from "./text.js";

const STEP_SECONDS = { ArrowLeft: -1, ArrowRight: 1, ArrowDown: -5, ArrowUp: 5, PageDown: -60, PageUp: 60 };

export class Timeline {
  #slider = $("timeline");
  #start = 0;
  #end = 1;
  #seconds = 0;
  #dragging = false;

  constructor(onSeek, onToggle) {
    const seek = (seconds) => onSeek(Math.max(this.#start, Math.min(seconds, this.#end - 0.05)));
    const slider = this.#slider;
    slider.addEventListener("pointerdown", (event) => {
      slider.setPointerCapture(event.pointerId);
      this.#dragging = true;
      this.#point(event);
    });
    slider.addEventListener("pointermove", (event) => this.#point(event));
    slider.addEventListener("pointercancel", () => (this.#dragging = false));
    slider.addEventListener("pointerup", (event) => {
      if (!this.#dragging) return;
      this.#dragging = false;
      seek(this.#point(event));
    });
    slider.addEventListener("keydown", (event) => {
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      if (event.key in STEP_SECONDS) seek(this.#seconds + STEP_SECONDS[event.key]);
      else if (event.key === "Home") seek(this.#start);
      else if (event.key === "End") seek(this.#end);
      else if (event.key === " " || event.key === "Enter") onToggle();
      else return;
      event.preventDefault();
    });
  }

  /** `hits` are marked, and the `chosen` span most. Without a `curve` it is a plain bar. */
  draw({ start_seconds: start, end_seconds: end }, curve, hits, chosen) {
    [this.#start, this.#end] = [start, end];
    this.#slider.classList.toggle("plain", !curve);
    this.#slider.setAttribute("aria-valuemin", start);
    this.#slider.setAttribute("aria-valuemax", end);
    $("axis-start").textContent = clock(start);
    $("axis-end").textContent = clock(end);
    $("axis-name").textContent = curve ? "match over time" : "";
    $("marks").replaceChildren(...hits.map((hit) => this.#mark(hit.start_seconds, hit.end_seconds, "")));
    if (chosen?.end > chosen?.start) $("marks").append(this.#mark(chosen.start, chosen.end, "chosen"));
    this.#drawCurve(curve?.values ?? [], curve?.measure === "confidence");
  }

  show(seconds) {
    this.#seconds = seconds;
    this.#slider.setAttribute("aria-valuenow", seconds.toFixed(1));
    this.#slider.setAttribute("aria-valuetext", clock(seconds));
    if (!this.#dragging) $("playhead").style.left = `${100 * this.#share(seconds)}%`;
  }

  #share(seconds) {
    return Math.max(0, Math.min(1, (seconds - this.#start) / (this.#end - this.#start || 1)));
  }

  #point(event) {
    const box = this.#slider.getBoundingClientRect();
    const share = Math.max(0, Math.min(1, (event.clientX - box.left) / box.width));
    const seconds = this.#start + share * (this.#end - this.#start);
    $("pointed").textContent = clock(seconds);
    $("pointed").style.left = `clamp(1.6rem, ${100 * share}%, 100% - 1.6rem)`;
    if (this.#dragging) $("playhead").style.left = `${100 * share}%`;
    return seconds;
  }

  #mark(start, end, className) {
    const mark = document.createElementNS("http://www.w3.org/2000/svg", "rect");
    const [from, to] = [start, end].map((each) => 1000 * this.#share(each));
    const attributes = { x: from, width: Math.max(to - from, 4), height: 100, class: className };
    for (const [name, value] of Object.entries(attributes)) mark.setAttribute(name, value);
    return mark;
  }

  /** Confidence has a fixed scale, so that a weak match looks weak. A score has none, and fills the height. */
  #drawCurve(values, isConfidence) {
    const known = values.filter((value) => value !== null);
    const [low, high] = isConfidence ? [0, 1] : [Math.min(...known), Math.max(...known)];
    const y = (value) => 97 - (88 * (value - low)) / (high - low || 1);
    const step = 1000 / values.length;
    let [line, area, run] = ["", "", []];
    for (const [index, value] of [...values, null].entries()) {
      if (value !== null) {
        if (!run.length) run.push([index * step, y(value)]);
        run.push([(index + 0.5) * step, y(value)]);
      } else if (run.length) {
        run.push([index * step, run.at(-1)[1]]);
        line += `M${run.join("L")}`;
        area += `M${run[0][0]},100L${run.join("L")}V100Z`;
        run = [];
      }
    }
    $("line").setAttribute("d", line);
    $("area").setAttribute("d", area);
    for (const end of ["y1", "y2"]) $("strong-level").setAttribute(end, isConfidence ? y(STRONG) : -9);
  }
}
