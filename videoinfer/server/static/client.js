// Every request goes through here, pictures too, so the token is only ever in a header.

const PATIENCE_MILLISECONDS = 8000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem("token") !== null;
export const setToken = (token) => sessionStorage.setItem("token", token);

export const sourcePath = (name) => `sources/${encodeURIComponent(name)}`;

// `patient` is for changes, which may have to load a model. One with a `signal` waits until that.
export async function request(path, { method = "GET", body, patient = false, signal } = {}) {
  const response = await fetch(path, {
    method,
    body: body && JSON.stringify(body),
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem("token")}` }),
    },
    signal: signal ?? (patient ? null : AbortSignal.timeout(PATIENCE_MILLISECONDS)),
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Refused(response.status, answer.detail ?? `The server answered ${response.status}.`);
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
