// Widgets that views share.

import { h } from "./dom.js";
import { formatAmount, formatPercent, getAmount, getResourceLabel } from "./format.js";
import { buildLink, buildLinkWithParams, navigateTo } from "./route.js";

const TYPING_DEBOUNCE_MS = 300;

export const createHeading = (title, ...siblings) => h("div.heading", h("h1", title), siblings);

export function createCard(title, body, ...siblings) {
  return h("section.card", h("div.card-head", h("h2", title), siblings), body);
}

export const createLoadingIndicator = () => h("div", h("p.loading", "Loading…"));

export function createEmptyState(title, hint, command) {
  return h("div.empty", h("strong", title), hint && h("p", hint), command && h("code", command));
}

export const createBadge = (state, text = state) => h("span.badge", { "data-state": state }, text);

export const createChips = (map) =>
  Object.entries(map).map(([key, value]) => h("span.chip", value ? `${key}=${value}` : key));

/** `columns` maps each title to a function of a row. A title that ends in # is right-aligned. */
export function createTable(columns, rows, rowProperties = () => ({})) {
  const entries = Object.entries(columns);
  const getAlignClass = (title) => (title.endsWith("#") ? ".numeric" : "");
  const head = entries.map(([title]) => h(`th${getAlignClass(title)}`, title.replace(/#$/, "")));
  const createCells = (row) =>
    entries.map(([title, renderCell]) => h(`td${getAlignClass(title)}`, null, renderCell(row)));
  const body = rows.map((row) => h("tr", rowProperties(row), createCells(row)));
  return h("div.table-scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Create a list of names and values. Entries with an empty value are omitted. */
export function createPropertyList(entries) {
  const nonEmptyEntries = Object.entries(entries).filter(
    ([, value]) => value && value.length !== 0,
  );
  return h(
    "dl.properties",
    nonEmptyEntries.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

export const toCssPercent = (fraction) => `${Math.min(1, Math.max(0, fraction || 0)) * 100}%`;

/** Create a stacked bar from `{ kind: fraction }`, with `markers` drawn over it. */
export function createBar(fractions, ...markers) {
  const createSegment = ([kind, fraction]) =>
    h("i", { "data-state": kind, style: { width: toCssPercent(fraction) } });
  return h("div.bar", Object.entries(fractions).map(createSegment), markers);
}

/** Create a tile with the utilization of resource `name` in `totals`, a cluster or a node. */
export function createGauge(name, totals) {
  const [used, foreign, capacity] = ["allocated", "occupied", "capacity"].map((field) =>
    getAmount(totals[field], name),
  );
  const pending = getAmount(totals.pending, name);
  return h(
    "div.tile",
    h("h2", getResourceLabel(name)),
    h("b", capacity ? formatPercent((used + foreign) / capacity) : "–"),
    createBar({ allocated: used / capacity, foreign: foreign / capacity }),
    h(
      "small",
      `${formatAmount(name, used)} of ${formatAmount(name, capacity)}`,
      foreign > 0 && h("div", `${formatAmount(name, foreign)} foreign`),
      pending > 0 && h("div.waiting", `${formatAmount(name, pending)} waiting`),
    ),
  );
}

export function createLegend(kinds) {
  const createEntry = ([kind, text]) => h("span", h("i", { "data-state": kind }), text);
  return h("div.legend", Object.entries(kinds).map(createEntry));
}

/** Create links that each set the parameter `name`. `options` is a list of `[value, text]`. */
export function createChoiceGroup(name, options, selected) {
  const createOption = ([value, text]) =>
    h(
      "a",
      { href: buildLinkWithParams({ [name]: value }), "aria-current": value === selected },
      text,
    );
  return h("div.choice", { role: "group", "aria-label": name }, options.map(createOption));
}

/** Create inputs bound to URL parameters. A change clears those in `resets`, such as cursors. */
export function createFilters(fields, resets = []) {
  const inputs = Object.entries(fields).map(([name, { text, suggestions }]) => {
    let timer;
    const applyFilter = () => {
      clearTimeout(timer);
      if (!input.isConnected) return;
      const clearedParams = Object.fromEntries(resets.map((param) => [param, null]));
      navigateTo({ ...clearedParams, [name]: input.value.trim() }, { replace: true });
    };
    const input = h("input", {
      name,
      type: "search",
      placeholder: text,
      "aria-label": text,
      list: suggestions && `${name}-suggestions`,
      autocomplete: "off",
      onchange: applyFilter,
      oninput() {
        clearTimeout(timer);
        // The service would reject an incomplete value, so that is applied only on Enter.
        const isComplete = !input.value || !suggestions || suggestions.includes(input.value);
        if (isComplete) timer = setTimeout(applyFilter, TYPING_DEBOUNCE_MS);
      },
    });
    return input;
  });
  const lists = Object.entries(fields).map(
    ([name, { suggestions }]) =>
      suggestions &&
      h(
        "datalist",
        { id: `${name}-suggestions` },
        suggestions.map((value) => h("option", { value })),
      ),
  );
  return h("div.filters", { role: "search" }, inputs, lists);
}

export function createPager(
  name,
  cursor,
  next,
  [firstLabel, nextLabel] = ["First page", "Next page"],
) {
  const createPageLink = (value, text) =>
    h("a.button", { href: buildLinkWithParams({ [name]: value }) }, text);
  return (
    Boolean(cursor || next) &&
    h(
      "div.pager",
      cursor && createPageLink(null, firstLabel),
      next && createPageLink(next, nextLabel),
    )
  );
}

export const createPositionLink = (at, text) =>
  h(
    "a.position-link",
    { href: buildLinkWithParams({ at }), title: "See the cluster as it was then" },
    text,
  );

export const createNodeLink = (id) => id && h("a", { href: buildLink(`nodes/${id}`) }, id);
export const createQueueLink = (queue) =>
  h("a", { href: buildLink("applications", { queue }) }, queue);
export const createApplicationLink = (id, container, text = container ?? id) =>
  h("a", { href: buildLink(`applications/${id}`, { container }) }, text);

/** Wrap a user-triggered `operation` so that a failure is shown in an alert. */
export const alertOnError = (operation) => () =>
  operation().catch((error) => alert(`Clew: ${error.message}`));
