// What every list has: a filter, columns to sort by, and pages. All of it is kept in the address.

import { changed } from "./address.js";
import { h } from "./dom.js";
import { table } from "./parts.js";
import { number } from "./words.js";

const PAGE = 50;

export const filterBox = (label, { q }) =>
  h("input.filter", {
    type: "search",
    maxlength: 200,
    "aria-label": label,
    placeholder: label,
    value: q,
  });

/** Links that set one option. Each choice is a value, with null for any, and a label. */
export const choices = (name, options, all) =>
  h(
    "nav.chips",
    { "aria-label": `By ${name}` },
    all.map(([value, label]) => {
      const isChosen = (options[name] ?? null) === value;
      const to = changed({ [name]: value, cause: null, exit_code: null, waiting_for: null });
      return h("a", { href: to, "data-key": value, "aria-current": isChosen && "true" }, label);
    }),
  );

/** A filter that is in force, as a link that takes it away. */
export const inForce = (label, ...names) =>
  h(
    "a.in-force",
    {
      href: changed(Object.fromEntries(names.map((name) => [name, null]))),
      title: "Remove this filter",
    },
    `${label} ×`,
  );

export const teamInForce = ({ team }) => team != null && inForce(`team ${team || "none"}`, "team");

/** For a list that the service gives whole: filters it by name, sorts it, and takes one page. */
export function pageOf(all, { q = "", sort = "name", page = 1 }, sorts) {
  const name = sort.replace(/^-/, "");
  const [key, sign] = [
    Object.hasOwn(sorts, name) ? sorts[name] : sorts.name,
    sort === name ? 1 : -1,
  ];
  const found = all
    .filter((it) => sorts.name(it).toLowerCase().includes(q.toLowerCase()))
    .sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
  return { items: found.slice((page - 1) * PAGE, page * PAGE), count: found.length };
}

/** A column's `sort` is the order that a first click on its title gives. */
export function list({ items, count, more }, options, keyOf, columns, whenEmpty) {
  const sortable = columns.map((it) => (it?.sort ? { ...it, ...sorting(it, options.sort) } : it));
  return h(
    "section.panel.list",
    { "aria-label": "Results" },
    count > 0 ? pager(Number(options.page ?? 1), count, more) : h("p.muted", whenEmpty),
    items.length > 0 && table(items, keyOf, sortable),
    count > PAGE && items.length > 10 && pager(Number(options.page ?? 1), count, more),
  );
}

const reversed = (sort) => (sort.startsWith("-") ? sort.slice(1) : `-${sort}`);

function sorting({ title, sort }, current = "") {
  const isInUse = [sort, reversed(sort)].includes(current);
  const to = changed({ sort: isInUse ? reversed(current) : sort });
  return {
    header: h("a", { href: to }, title),
    order: isInUse && (current.startsWith("-") ? "descending" : "ascending"),
  };
}

function pager(page, count, more) {
  const [first, last] = [(page - 1) * PAGE + 1, Math.ceil(count / PAGE)];
  const shown = first > count ? "None" : `${number(first)}–${number(Math.min(page * PAGE, count))}`;
  const turn = (label, to) =>
    h("a.button", { href: changed({ page: to > 1 ? to : null }), "data-key": label }, label);
  return h(
    "nav.pager",
    { "aria-label": "Pages of the list" },
    h("span.muted", `${shown} of ${more ? "more than " : ""}${number(count)}`),
    page > 2 && turn("First", 1),
    page > 1 && turn("Previous", Math.min(page - 1, last)),
    page < last && turn("Next", page + 1),
    page < last - 1 && !more && turn("Last", last),
  );
}
