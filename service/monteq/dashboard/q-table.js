// The table of action values. Search and pagination are server-side, so any size works.

import { h, patchChildren } from "./dom.js";
import { renderErrorBars } from "./error-bars.js";
import {
  EMPTY_CELL,
  formatCount,
  formatInteger,
  formatRounded,
  formatSentence,
  formatStandardError,
} from "./format.js";
import { SectionLoader } from "./polling.js";
import { createStateSearch, hasDisplayDimensions } from "./state-search.js";
import { fetchStates, rankActions } from "./states.js";
import { getUrlParameter, setUrlParameters } from "./url-state.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderNotice,
  renderPager,
  renderTable,
  renderTruncated,
} from "./widgets.js";

const PAGE_SIZE = 10;
const DEBOUNCE_MS = 200;
const MAX_ACTION_COLUMNS = 32; // with more actions, a row shows only the top-ranked ones
const RANK_HEADERS = ["Best", "2nd", "3rd", "4th"];

export function createQTableSection(learner, mdp) {
  const { fields, buildSearchParameter } = createStateSearch(mdp);
  const visitedCheckbox = h("input", {
    type: "checkbox",
    checked: !getUrlParameter("unvisited").length,
  });
  const departuresCheckbox = h("input", {
    type: "checkbox",
    checked: getUrlParameter("departures").length > 0,
  });
  const body = h("div");
  const loader = new SectionLoader(fetchData, render);
  let [offset, debounceTimer] = [0, null];

  function fetchData() {
    setUrlParameters({
      unvisited: visitedCheckbox.checked ? null : 1,
      departures: departuresCheckbox.checked ? 1 : null,
    });
    const filters = {
      search: buildSearchParameter(),
      visited: visitedCheckbox.checked,
      departures: departuresCheckbox.checked,
    };
    return fetchStates(learner, mdp, { ...filters, offset, limit: PAGE_SIZE });
  }

  function goToPage(newOffset) {
    offset = newOffset;
    loader.refresh();
  }

  function oninput() {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(goToPage, DEBOUNCE_MS, 0);
  }

  function render({ states, actions, matches, nextOffset, reason, withheldReason }) {
    if (!states.length && offset) return goToPage(0);
    if (!states.length) {
      return patchChildren(
        body,
        renderEmptyState(`No state ${visitedCheckbox.checked ? "with data " : ""}matches.`),
      );
    }
    const rangeText = `${formatInteger(offset + 1)}–${formatInteger(offset + states.length)}`;
    patchChildren(
      body,
      withheldReason &&
        renderNotice(
          formatSentence(`state values are withheld, and Q is no safer: ${withheldReason}`),
        ),
      renderStatesTable(states, actions, mdp, Boolean(learner.baseline)),
      renderPager(
        `${rangeText} of ${formatCount(matches, "state")}. ± is one standard error.`,
        ["Previous", offset > 0 && (() => goToPage(Math.max(offset - PAGE_SIZE, 0)))],
        ["Next", nextOffset !== null && (() => goToPage(nextOffset))],
      ),
      reason && reason !== withheldReason && renderNotice(formatSentence(reason)),
    );
  }

  const controls = h(
    "div",
    { class: "controls", role: "search", oninput },
    fields,
    h("label", {}, "Only with data", visitedCheckbox),
    learner.baseline && h("label", {}, "Only departures", departuresCheckbox),
  );
  return {
    element: renderCard("q", "Action values", controls, loader.notice, body),
    update: ({ version }) => loader.refreshIfChanged(version),
  };
}

function renderStatesTable(states, actions, mdp, hasBaseline) {
  const [title, ...names] = renderStateNames(states, mdp);
  const byRank = actions.length > MAX_ACTION_COLUMNS;
  const columns = [
    [title],
    ["Best action"],
    ...(hasBaseline ? [["Baseline"]] : []),
    ["State value", "number"],
    ...(byRank ? RANK_HEADERS : actions.map((action) => `Q(${action})`)).map((text) => [
      text,
      "number",
    ]),
    ["Leading actions, 95% bars", "error-bars-cell"],
  ];
  const renderActionName = (action) =>
    action === null ? EMPTY_CELL : renderTruncated(actions[action]);
  const rows = states.map((state, index) => {
    const displayedActions = byRank
      ? rankActions(state).slice(0, RANK_HEADERS.length)
      : [...actions.keys()];
    const isUnsettled = state.greedyAction !== null && !state.settled;
    return h(
      "tr",
      { "data-key": state.index },
      h("th", { scope: "row" }, names[index]),
      h(
        "td",
        {},
        renderActionName(state.greedyAction),
        isUnsettled && [" ", renderBadge("warning", "unsettled")],
      ),
      hasBaseline &&
        h(
          "td",
          { class: !state.deviatesFromBaseline && "muted" },
          state.deviatesFromBaseline || state.baseline === null
            ? renderActionName(state.baseline)
            : "the same",
        ),
      renderValueCell(state.value, state.error, state.visits, ""),
      displayedActions.map((action) =>
        renderQCell(state, action, byRank && `${actions[action]}: `),
      ),
      h("td", { class: "error-bars-cell" }, renderErrorBars(state, actions)),
    );
  });
  return renderTable("Action values by state", columns, rows);
}

/** Render the header, then each state. Its dimensions share the one sticky cell. */
function renderStateNames(states, mdp) {
  const space = mdp.displaySpaces.states;
  const getIdParts = (text) => (hasDisplayDimensions(mdp) ? [String(text)] : []);
  const lines = [
    [...getIdParts("state"), ...(space?.dimensions.map(({ name }) => name) ?? ["state"])],
    ...states.map(({ rawState, index }) => [
      ...getIdParts(rawState),
      ...(space?.formatLabel(index) ?? [rawState]),
    ]),
  ];
  const widths = lines[0].map((_, index) => Math.max(...lines.map((parts) => parts[index].length)));
  const renderPart = (text, index) =>
    h("span", { style: `--character-count: ${widths[index]}` }, renderTruncated(text));
  return lines.map((parts) =>
    parts.length > 1
      ? h("span", { class: "state-dimensions" }, parts.map(renderPart))
      : renderTruncated(parts[0]),
  );
}

function renderQCell(
  { q, standardErrors, pairVisits, legal, greedyAction, rivals },
  action,
  label,
) {
  if (!legal[action] && q[action] === null)
    return h("td", { class: "number muted" }, "not allowed");
  if (!pairVisits[action] && q[action] === null)
    return h("td", { class: "number muted" }, EMPTY_CELL);
  const className = action === greedyAction ? "greedy" : rivals[action] ? "rival" : "";
  return renderValueCell(q[action], standardErrors[action], pairVisits[action], className, label);
}

function renderValueCell(value, standardError, visits, className, label) {
  return h(
    "td",
    { class: `number ${className}` },
    h("span", { class: "value" }, label, formatRounded(value, standardError)),
    h("span", { class: "muted" }, formatStandardError(value, standardError)),
    h("small", {}, formatCount(visits, "visit")),
  );
}
