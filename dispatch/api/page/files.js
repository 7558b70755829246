// A container's inputs and outputs, and downloading an output that the service keeps.

import { button } from "./actions.js";
import { h, save } from "./dom.js";
import { list } from "./lists.js";
import { facts, panel } from "./parts.js";
import { get, request } from "./requests.js";
import { size } from "./words.js";

const MAX_DOWNLOAD = 256 * 2 ** 20; // a browser holds all of it in memory
const MAX_HEADER = 2 ** 16;
const MAX_DECLARED = 100;

export async function files({ uuid, inputs = [], outputs = [], array_index: index }, options) {
  if (!inputs.length && !outputs.length) return null;
  const lines = (all, words) => [
    all
      .slice(0, MAX_DECLARED)
      .map((it) => h("p", words(it).replaceAll("{index}", index ?? "{index}"))),
    all.length > MAX_DECLARED && h("p.muted", `dispatch show lists all ${all.length}.`),
  ];
  const source = ({ source }) => source.replace(/^upload:\w+\//, "the upload ");
  const declared = facts({
    Inputs: inputs.length && lines(inputs, (it) => `${it.path} ← ${source(it)}`),
    Outputs: outputs.length && lines(outputs, (it) => it.path + (it.url && ` → ${it.url}`)),
  });
  const columns = [
    { title: "Stored file", sort: "name", cell: (it) => it.path },
    { title: "Size", sort: "-size", kind: "number", cell: (it) => size(it.size) },
    { title: "Where", cell: (it) => it.url || kept(uuid, it) },
  ];
  const { page, sort } = options;
  const stored =
    outputs.length > 0 && (await get("dashboard/files", { container_uuid: uuid, page, sort }));
  return panel(
    "Files",
    declared,
    stored && list(stored, options, (it) => it.path, columns, "No output is stored."),
  );
}

function kept(uuid, file) {
  if (file.path.endsWith("/") || file.size > MAX_DOWNLOAD) return h("code", `dispatch get ${uuid}`);
  return button("Download", { subject: file.path, change: () => download(uuid, file) });
}

/** The service sends a line of JSON, and then the file's bytes. */
async function download(uuid, { path, size }) {
  const route = `dispatch/v1/containers/${encodeURIComponent(uuid)}/download`;
  const parcel = await (await request(route, { path }, { timeout: 30 * 60_000 })).blob();
  const start = new Uint8Array(await parcel.slice(0, MAX_HEADER).arrayBuffer()).indexOf(10) + 1;
  const { name, error } = JSON.parse(await parcel.slice(0, start).text());
  const content = parcel.slice(start, start + size);
  if (!name || content.size < size) throw new Error(error ?? "it did not all arrive");
  save(content, path.split("/").at(-1));
}
