// The HTTP client for the server that this page came from.

const TIMEOUT_MS = 3000;
// A proxy may serve the page at its prefix, with or without the last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const KEY_NAME = `lockstep-key ${BASE}`;

class HttpError extends Error {
  constructor(status) {
    super(`HTTP ${status}`);
    this.status = status;
  }
}

class Server {
  key = withStorage((storage) => storage.getItem(KEY_NAME));

  useKey(key) {
    this.key = key;
    withStorage((storage) => storage.setItem(KEY_NAME, key));
  }

  async get(path) {
    // A header is a string of bytes, and the server expects those of UTF-8.
    const token = String.fromCharCode(...new TextEncoder().encode(this.key ?? ""));
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const reply = await fetch(BASE + path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok) throw new HttpError(reply.status);
    return reply.json();
  }
}

/** A browser that blocks storage throws, and then the key lasts only until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
