// Every request goes through here, pictures too, so the token is only ever in a header.

const TIMEOUT_MILLISECONDS = 8000;

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem("token") !== null;
export const setToken = (token) => sessionStorage.setItem("token", token);

export const sourcePath = (name) => `sources/${encodeURIComponent(name)}`;

// A change may have to load a model, and so has no `timeout`. A `signal` takes the timeout's place.
export async function request(path, { method = "GET", body, timeout = true, signal } = {}) {
  const isJson = body && !(body instanceof Blob);
  const response = await fetch(path, {
    method,
    body: isJson ? JSON.stringify(body) : body,
    headers: {
      ...(isJson && { "Content-Type": "application/json" }),
      ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem("token")}` }),
    },
    signal: signal ?? (timeout ? AbortSignal.timeout(TIMEOUT_MILLISECONDS) : null),
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new HttpError(response.status, answer.detail ?? `The server answered ${response.status}.`);
}

export const explain = (error) =>
  error instanceof TypeError ? "The server cannot be reached." : error.message;

// One call at a time, and none while the tab is hidden. `step` gives the pause after it.
export async function repeat(step) {
  for (;;) {
    const pause = document.hidden ? 250 : await step();
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
