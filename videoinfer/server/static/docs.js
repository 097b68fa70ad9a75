// Shows openapi.json.

import { element } from "./dom.js";

const prose = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

const item = (name, text) => element("li", "", element("code", "", name), " ", ...prose(text));

function describe(path, method, operation) {
  const items = (operation.parameters ?? [])
    .filter((parameter) => parameter.in === "query")
    .map(({ name, description = "", schema }) => {
      const usual = (schema.default ?? "") === "" ? "" : ` Default: ${schema.default}.`;
      return item(`?${name}=`, description + usual);
    });
  for (const [kind, { schema }] of Object.entries(operation.requestBody?.content ?? {})) {
    const keys = Object.keys(schema.properties ?? {}).map((key) => `\`${key}\``);
    const fields = keys.length ? ` with ${keys.join(", ")}. ${schema.description}` : "";
    items.push(item(kind, `as the body${fields}`));
  }
  return element(
    "section",
    "",
    element("h2", "", `${method.toUpperCase()} ${path}`),
    element("p", "", ...prose(operation.description)),
    ...(items.length ? [element("ul", "quiet", ...items)] : []),
  );
}

const api = await (await fetch("openapi.json")).json();
const main = document.querySelector("main");
main.append(element("p", "", ...prose(api.info.description)));
for (const [path, operations] of Object.entries(api.paths)) {
  main.append(...Object.entries(operations).map((entry) => describe(path, ...entry)));
}
