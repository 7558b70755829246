// Pieces that several pages use.

import { href } from "./address.js";
import { h } from "./dom.js";
import { ago, date, number } from "./words.js";

/** It depends on the name alone, so it is the same on every page and after a reload. */
export function colourOf(batch = "") {
  const hash = [...batch].reduce((sum, it) => (sum * 31 + it.codePointAt(0)) % 65521, 1);
  const hue = 130 + ((hash * 137) % 230); // amber and red are kept for trouble
  return `oklch(${0.42 + 0.06 * (hash % 3)} 0.13 ${hue})`;
}

export const swatch = (colour) => h("i.swatch", { style: { "--colour": colour } });
export const badge = (word) => h("span.badge", { "data-condition": word }, word);
export const heading = (text, ...rest) => h("div.heading", h("h2.title", text), rest);
export const panel = (title, ...content) =>
  h("section.panel", { "aria-label": title, "data-key": title }, h("h2", title), content);

export const link = (to, ...content) => h("a", { href: to, "data-key": to }, content);
export const containerLink = ({ uuid, name }) => link(href("container", uuid), name || uuid);
export const instanceLink = (id) => link(href("instance", id), id);
export const instanceName = (id, { may }) => (may.operate ? instanceLink(id) : id);
export const listLink = (options, ...content) => link(href("containers", "", options), content);

/** The options that select a batch. Two teams may each have one of the same name. */
export const inBatch = ({ batch, team }, { has_teams: hasTeams }) => ({
  batch,
  team: hasTeams ? team : null,
});

export function batchLink(it, status) {
  const { batch, team } = inBatch(it, status);
  const name = [swatch(colourOf(batch)), batch || h("i", "no batch")];
  return status.standalone ? link(href("batch", batch, { team }), name) : batch;
}

/** A count of containers, which leads to them. */
export const count = (value, options, tag = "span") =>
  value ? listLink(options, h(tag, number(value))) : h("span.muted", "0");

export const time = (text) => text && h("time", { datetime: text, title: date(text) }, ago(text));

export const piece = (part, colour, attributes, label) =>
  h(
    attributes?.href ? "a.piece" : "span.piece",
    { ...attributes, style: { width: `${100 * part}%`, "--colour": colour } },
    label,
  );

/**
 * A column has a `title`, and a `cell` that draws an item. A column that is false is left out.
 * On a narrow screen each row becomes a block, with each cell after its column's title.
 */
export function table(items, keyOf, allColumns) {
  const columns = allColumns.filter(Boolean);
  const head = ({ title, header, order, kind }) =>
    h("th", { scope: "col", "aria-sort": order, class: kind }, header ?? title);
  const row = (item) =>
    h(
      "tr",
      { "data-key": keyOf(item) },
      columns.map(({ title, cell, kind }) =>
        h("td", { "data-title": title, class: kind }, cell(item) || null),
      ),
    );
  return h("table", h("thead", h("tr", columns.map(head))), h("tbody", items.map(row)));
}

/** Those that have no value are left out. */
export const facts = (named) =>
  h(
    "dl",
    Object.entries(named)
      .filter(([, value]) => value && value.length !== 0)
      .map(([name, value]) => h("div", { "data-key": name }, h("dt", name), h("dd", value))),
  );
