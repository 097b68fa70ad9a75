// The forms that add, edit and remove a camera.

import { request, sourcePath } from "./client.js";
import { onSubmit, openForm } from "./dialogs.js";
import { byId, setText } from "./dom.js";

const USER_ONLY = /^(\w+:\/\/[^:/@]+)@/;

const form = byId("adding").querySelector("form");
const fields = form.elements;

const paramsText = (params) =>
  Object.entries(params ?? {}).map(([key, value]) => `${key}=${value}`).join("\n");

// A value that reads as before keeps its type, since the text "false" is true in Lua.
function parseParams(text, before = {}) {
  const params = new Map();
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [, key, value] = line.match(/^\s*([^=]*[^=\s])\s*=(.*)$/s) ?? [];
    if (!key) throw new Error("Write each param as key=value, on a line of its own.");
    if (params.has(key)) throw new Error(`The param ${key} is given twice.`);
    const isKept = Object.hasOwn(before, key) && value.trim() === String(before[key]).trim();
    params.set(key, isKept ? before[key] : value.trim());
  }
  return Object.fromEntries(params);
}

// After a user's name, or after `***`, which keeps the stored user.
function withPassword(url, password) {
  if (!password) return url;
  if (!USER_ONLY.test(url)) throw new Error("With a password in its own field, write the URL as rtsp://user@host/path.");
  return url.replace(USER_ONLY, `$1:${encodeURIComponent(password).replaceAll("*", "%2A")}@`);
}

async function offerFiles() {
  const files = await (await request("wall/files")).json();
  fields.file.replaceChildren(new Option("Choose…", ""), ...files.map((path) => new Option(path, path)));
  byId("files").hidden = !files.length;
}

export class CameraForms {
  // `onChanged` fetches the state.
  constructor(onChanged) {
    onSubmit("adding", () => this.save().then(onChanged));
    onSubmit("removing", async () => {
      await request(sourcePath(byId("removing-name").textContent), { method: "DELETE" });
      await onChanged();
    });
    fields.file.addEventListener("change", () => (fields.url.value = fields.file.value));
    fields.url.addEventListener("input", () => (fields.file.value = ""));
  }

  // Without a source, it adds one.
  edit(source = null) {
    form.reset();
    fields.url.value = source?.url ?? "";
    fields.name.value = source?.name ?? "";
    fields.params.value = paramsText(source?.params);
    fields.name.disabled = Boolean(source);
    this.source = source;
    setText(byId("adding-title"), source ? "Edit this camera" : "Add a camera");
    setText(byId("name-label"), source ? "Name (fixed, since its results are kept under it)" : "Name (optional)");
    setText(form.querySelector(".primary"), source ? "Save" : "Add");
    byId("hidden-note").hidden = !`${fields.url.value} ${fields.params.value}`.includes("***");
    byId("new-password").hidden = !fields.url.value.includes("://***@");
    openForm("adding");
    // The form works without them, and a lost connection has its own notice.
    offerFiles().catch(() => {});
  }

  remove(name) {
    setText(byId("removing-name"), name);
    openForm("removing");
  }

  async save() {
    const { source } = this;
    const url = withPassword(fields.url.value.trim(), fields.password.value);
    // A camera that is down connects at once if it is sent its URL.
    const isDown = /connecting/.test(source?.state) && url.includes("://");
    // Only what was changed is sent, so that the rest stays exactly as it is stored.
    const body = {
      ...((url !== source?.url || isDown) && { url }),
      ...(fields.params.value !== paramsText(source?.params) && {
        params: parseParams(fields.params.value, source?.params),
      }),
    };
    if (!source) {
      body.name = fields.name.value.trim() || null;
      await request("sources", { method: "POST", body, timeout: false });
    } else if (Object.keys(body).length) {
      await request(sourcePath(source.name), { method: "PATCH", body, timeout: false });
    }
  }
}
