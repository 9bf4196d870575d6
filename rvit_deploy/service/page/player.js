// Plays a video's own file or, where the browser cannot, an HLS stream that the server converts as it is asked.

import { ApiError, call, json, keyOf, renewSession, unreachable, videoUrl } from "./api.js";
import { $, clock, nameAndFolder, recorded } from "./text.js";
import { Timeline } from "./timeline.js";

const RETRY = { maxNumRetry: 2, retryDelayMs: 500, maxRetryDelayMs: 1000 };
const HLS_SETTINGS = {
  maxBufferLength: 20, // each second ahead costs the server work
  maxMaxBufferLength: 20,
  backBufferLength: 120,
  fragLoadPolicy: { default: { maxTimeToFirstByteMs: 130_000, maxLoadTimeMs: 180_000, timeoutRetry: RETRY, errorRetry: RETRY } },
};

export class Player {
  #video = $("video");
  #timeline = new Timeline((seconds) => this.#seek(seconds), () => this.#toggle());
  #loading = new AbortController();
  #chosen = null; // {video_id, video_stream, start, end}. A whole video has no start, and only a hit has an end.
  #marks = [null, []];
  #details = null; // from /v1/library/videos/ID
  #hls = null;
  #converting = false;
  #seconds = 0;
  #ready = false;
  #failed = false;
  #wantsToPlay = false;

  constructor() {
    const video = this.#video;
    video.addEventListener("loadedmetadata", () => this.#loaded());
    video.addEventListener("error", () => this.#recover(video.error?.code === MediaError.MEDIA_ERR_NETWORK));
    video.addEventListener("ended", () => this.#want(false));
    video.addEventListener("click", () => !video.controls && this.#toggle());
    for (const name of ["play", "pause"]) video.addEventListener(name, () => this.#ready && this.#want(!video.paused));
    for (const name of ["waiting", "seeking", "seeked", "canplay", "playing"]) {
      video.addEventListener(name, () => this.#ready && this.#note(["waiting", "seeking"].includes(name) ? "Loading…" : "", true));
    }
    video.addEventListener("timeupdate", () => this.#follow());
    video.addEventListener("playing", () => this.#animate());
    video.addEventListener("volumechange", () => $("mute").setAttribute("aria-pressed", video.muted));
    video.addEventListener("fullscreenchange", () => (video.controls = document.fullscreenElement === video));
    $("play").addEventListener("click", () => this.#toggle());
    $("save").addEventListener("click", () => this.#save());
    $("mute").addEventListener("click", () => (video.muted = !video.muted));
    $("enlarge").addEventListener("click", () => (video.requestFullscreen ?? video.webkitEnterFullscreen).call(video));
  }

  /** From the element's clock to the library's. A stream begins at the first picture. */
  get #shift() {
    return this.#converting ? this.#details.offset_seconds : 0;
  }

  get seconds() {
    this.#follow();
    return this.#seconds;
  }

  /** The hit that was opened or, if none was, where the player is. */
  get moment() {
    return this.#chosen.end === undefined ? { ...this.#chosen, start: this.seconds } : this.#chosen;
  }

  open(chosen, play) {
    const same = this.#ready && keyOf(this.#chosen) === keyOf(chosen);
    if (!same) this.close();
    this.#chosen = chosen;
    $("player").hidden = false;
    $("save").hidden = chosen.end === undefined;
    this.tell("");
    this.#want(play);
    this.#draw();
    if (same && !this.#isPastEnd()) return this.#seek(chosen.start ?? this.#details.start_seconds);
    this.#show(chosen.start ?? 0);
    this.#load();
  }

  /** The match over time and the hits, of this video. */
  mark(curve, hits) {
    this.#marks = [curve, hits];
    this.#draw();
  }

  close() {
    this.#unload();
    [this.#chosen, this.#details, this.#converting] = [null, null, false];
    $("player").hidden = true;
  }

  tell(text) {
    $("playing-note").textContent = text;
  }

  #draw() {
    const details = this.#details;
    const [name, folder] = nameAndFolder(details?.video ?? "");
    const tags = Object.entries(details?.tags ?? {}).map((pair) => pair.join("="));
    $("playing-name").textContent = name;
    $("playing-where").textContent = [folder, recorded(details ?? {}), ...tags].filter(Boolean).join(" · ");
    for (const id of ["mute", "enlarge", "save"]) $(id).disabled = !details?.playable;
    for (const id of ["copy", "similar"]) $(id).disabled = !details;
    $("play").disabled = details?.playable === false;
    this.#timeline.draw(details ?? { start_seconds: 0, end_seconds: 0 }, ...this.#marks, this.#chosen);
    this.#timeline.show(this.#seconds);
  }

  #isPastEnd() {
    return this.#chosen.start > this.#details.end_seconds + 1e-3;
  }

  async #load() {
    const signal = this.#unload();
    this.#note("Loading…", true);
    try {
      await renewSession();
      signal.throwIfAborted();
      const details = await json(videoUrl(this.#chosen), { signal });
      this.#details = details;
      this.#draw();
      if (this.#isPastEnd()) {
        this.tell(`The link is to ${clock(this.#chosen.start)}, but this video ends at ${clock(details.end_seconds)}.`);
        [this.#chosen, this.#seconds, $("save").hidden] = [{ ...this.#chosen, start: undefined, end: undefined }, 0, true];
      }
      this.#show(Math.max(this.#seconds, details.start_seconds));
      if (details.missing) throw new ApiError(404, { code: "video_missing" });
      if (!details.playable) throw new Error("This recording can be searched, but the library has no copy to play.");
      this.#converting ||= details.needs_clips;
      if (this.#converting) await this.#stream(videoUrl(details, "playlist.m3u8"), signal);
      else this.#video.src = videoUrl(details, "file");
    } catch (error) {
      if (!signal.aborted) this.#fail(error);
    }
  }

  async #stream(url, signal) {
    // A browser remembers a module that failed to load, by its address.
    const { default: Hls } = await import("./hls.light.min.js").catch(() => import(`./hls.light.min.js?${Date.now()}`)).catch(unreachable);
    if (signal.aborted) return;
    if (!Hls.isSupported()) return (this.#video.src = url); // an iPhone plays it by itself
    this.#hls = new Hls({ ...HLS_SETTINGS, startPosition: Math.max(0, this.#seconds - this.#shift) });
    this.#hls.on(Hls.Events.ERROR, (_, { fatal, type, response }) => {
      const isNetwork = type === Hls.ErrorTypes.NETWORK_ERROR;
      // Offline, it would wait in silence.
      if (fatal || (isNetwork && !navigator.onLine)) this.#recover(isNetwork, response?.code);
    });
    this.#hls.loadSource(new URL(url, location).href);
    this.#hls.attachMedia(this.#video);
  }

  #unload() {
    this.#loading.abort();
    this.#loading = new AbortController();
    this.#hls?.destroy();
    [this.#ready, this.#failed, this.#hls] = [false, false, null];
    this.#video.removeAttribute("src");
    this.#video.load();
    return this.#loading.signal;
  }

  #loaded() {
    if (!this.#video.videoWidth && !this.#converting) return this.#recover(false); // it would play the sound alone
    this.#ready = true;
    this.#seek(this.#seconds);
  }

  /** A <video> has the same error for a file that it cannot fetch as for one that it cannot decode, so ask. */
  async #recover(wasNetwork, status) {
    const signal = this.#unload();
    try {
      await renewSession(true);
      await call(videoUrl(this.#details, "file"), { headers: { Range: "bytes=0-0" }, signal });
      if (status === 422) throw new ApiError(status, { code: "unreadable_video" });
      if (wasNetwork) throw new Error("The video stopped loading. Press Play to try again.");
      if (this.#converting) throw new Error("This browser cannot play this video.");
      this.#converting = true;
      this.#load();
    } catch (error) {
      if (!signal.aborted) this.#fail(error);
    }
  }

  #fail({ message, status }) {
    this.#failed = true;
    this.#want(false);
    this.#note(status === 0 ? `${message} Press Play to try again.` : message);
  }

  #seek(seconds) {
    this.#show(seconds);
    if (this.#failed && this.#details?.playable) return this.#load();
    if (!this.#ready) return;
    // A little after, since rounding could show the frame before a cut.
    this.#video.currentTime = seconds - this.#shift + 2e-3;
    this.#resume();
  }

  #resume() {
    if (!this.#wantsToPlay) return this.#video.pause();
    this.#video.play().catch((error) => error.name === "NotAllowedError" && this.#want(false));
  }

  #toggle() {
    if (this.#details?.playable === false) return;
    this.#want(!this.#wantsToPlay);
    if (this.#failed) this.#load();
    else if (this.#video.ended) this.#seek(this.#details.start_seconds);
    else if (this.#ready) this.#resume();
  }

  async #save() {
    const { start, end } = this.#chosen;
    const name = `${$("playing-name").textContent.replace(/\.\w+$/, "")} ${+start.toFixed(1)}-${+end.toFixed(1)} s.mp4`;
    $("save").disabled = true;
    this.tell("Making the clip…");
    try {
      const reply = await call(videoUrl(this.#chosen, "full-clip", { start_seconds: start, end_seconds: end }));
      const href = URL.createObjectURL(await reply.blob().catch(unreachable));
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      this.tell("The clip is in your downloads.");
    } catch (error) {
      this.tell(`The clip was not saved. ${error.message}`);
    }
    $("save").disabled = !this.#details?.playable;
  }

  #want(playing) {
    this.#wantsToPlay = playing;
    $("play").classList.toggle("active", playing);
    $("play").setAttribute("aria-label", playing ? "Pause" : "Play");
  }

  #animate() {
    this.#follow();
    if (!this.#video.paused) requestAnimationFrame(() => this.#animate());
  }

  #follow() {
    if (this.#ready) this.#show(Math.max(0, this.#video.currentTime + this.#shift));
  }

  #show(seconds) {
    this.#seconds = seconds;
    this.#timeline.show(seconds);
    $("clock").textContent = clock(seconds);
  }

  /** One that is `passing` shows only if it lasts. */
  #note(text, passing = false) {
    Object.assign($("screen-note"), { textContent: text, className: passing ? "passing" : "" });
  }
}
