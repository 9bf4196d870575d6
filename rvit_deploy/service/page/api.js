// Calls to the service, and the key. Addresses are relative, so that the page also works under a proxy's prefix.

const STORED_KEY = "rvit-key";
const RENEW_MS = 30_000;
const TAB = crypto.getRandomValues(new Uint32Array(2)).join("");
// The service words its errors for programmers.
const MESSAGES = {
  0: "The server cannot be reached.",
  401: "This library needs its key.",
  403: "This library does not open at this address.",
  404: "This video is not in the library. It may have been removed.",
  408: "The connection is too slow.",
  413: "That file is too large.",
  video_missing: "This video’s file has been moved, changed or deleted since it was indexed.",
  unreadable_video: "That file is damaged, or of a kind that cannot be read.",
  too_much_work: "That took the server too long.",
};

/** Sends `refused` when the server wants another key, and `waiting` while it is starting or busy. */
export const server = new EventTarget();

export class ApiError extends Error {
  constructor(status, { code, message } = {}) {
    super(MESSAGES[code] ?? MESSAGES[status] ?? (status === 422 ? message : "Something went wrong on the server."));
    Object.assign(this, { status, code });
  }
}

const key = () => sessionStorage.getItem(STORED_KEY);
export const hasKey = () => key() !== null;
export const setKey = (text) => sessionStorage.setItem(STORED_KEY, text);

export function forgetKey() {
  sessionStorage.removeItem(STORED_KEY);
  dropCookie();
}

/** Tells videos apart. A file may hold several films, such as a dashcam's two lenses. */
export const keyOf = ({ video_id, video_stream }) => (video_stream ? `${video_id}#${video_stream}` : video_id);

export function videoUrl({ video_id, video_stream }, part, parameters) {
  const query = String(new URLSearchParams({ ...parameters, ...(video_stream && { video_stream }) }));
  return `v1/library/videos/${encodeURIComponent(video_id)}${part ? `/${part}` : ""}${query && `?${query}`}`;
}

/** Posts `body`, if there is one: a FormData as it is, and anything else as JSON. It waits for a busy server. */
export async function call(url, { body, signal, headers = {}, method = body ? "POST" : "GET" } = {}) {
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const sent = key();
  // A header holds bytes, so the key goes as UTF-8.
  if (sent !== null) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sent))}`;
  for (;;) {
    const reply = await fetch(url, { method, headers, body, signal }).catch(unreachable);
    if (reply.ok) return reply;
    const { error } = (await reply.json().catch(() => null)) ?? {};
    if (reply.status === 401 && sent === key()) server.dispatchEvent(new Event("refused"));
    if (![429, 503].includes(reply.status)) throw new ApiError(reply.status, error);
    server.dispatchEvent(new CustomEvent("waiting", { detail: { signal, starting: reply.status === 503 } }));
    await new Promise((resume) => setTimeout(resume, 1000 * (+reply.headers.get("Retry-After") || 2)));
  }
}

export function unreachable(error) {
  throw error.name === "AbortError" ? error : new ApiError(0);
}

export const json = async (url, options) => (await call(url, options)).json().catch(unreachable);

let renewal = null;

/** Pictures and players send no header, so they get a cookie. It runs out unless this tab keeps renewing it. */
export async function renewSession(afresh = false) {
  if (!hasKey()) return;
  if (afresh || !renewal || Date.now() - renewal.began > RENEW_MS) {
    renewal = { began: Date.now(), done: call(`v1/library/session?tab=${TAB}`, { method: "POST" }) };
  }
  try {
    await renewal.done;
  } catch (error) {
    renewal = null;
    throw error;
  }
  if (!hasKey()) dropCookie(); // it was locked meanwhile
}

function dropCookie() {
  renewal = null;
  document.cookie = `rvit_tab_${TAB}=; Max-Age=0; Path=${new URL("v1/library", location).pathname}`;
}

const keepSession = () => renewSession(true).catch(() => {}); // whatever needs the server next reports it
setInterval(keepSession, RENEW_MS);
addEventListener("pageshow", (event) => event.persisted && keepSession());
addEventListener("pagehide", dropCookie);
