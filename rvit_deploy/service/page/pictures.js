// The pictures that were searched for. No address can hold one, so it holds a name for it, which this tab knows.

const PREFIX = "rvit-picture-";
const files = new Map();

export function keepPicture(file) {
  const id = Date.now().toString(36);
  files.set(id, file);
  const reader = new FileReader();
  reader.onload = () => {
    try {
      if (files.has(id)) sessionStorage.setItem(PREFIX + id, JSON.stringify([file.name, reader.result]));
    } catch {
      // It is too large to outlast a reload.
    }
  };
  reader.readAsDataURL(file);
  return id;
}

export function findPicture(id) {
  const stored = sessionStorage.getItem(PREFIX + id);
  if (files.has(id) || !stored) return files.get(id);
  const [name, url] = JSON.parse(stored);
  const [, type, data] = url.match(/^data:(.*);base64,(.*)$/);
  return new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], name, { type });
}

export function forgetPictures() {
  files.clear();
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
}
