// The page of one learner. It polls the status; each section refetches only when that changes.

import { getJson, getLearnerPath, ignoreNotFound, LOOKUP_TIMEOUT_MS } from "./api.js";
import { createBatchesSection } from "./batches.js";
import { createComparisonSection } from "./comparison.js";
import { h, patchChildren } from "./dom.js";
import { createMapsSection } from "./maps.js";
import { startPolling } from "./polling.js";
import { createProgressSection } from "./progress.js";
import { createQTableSection } from "./q-table.js";
import { createDisplaySpaces } from "./spaces.js";
import { getEmptyStateMessage, renderSummary } from "./summary.js";
import { renderEmptyState } from "./widgets.js";

export function renderPage(main, name) {
  document.title = `${name} · Monteq`;
  const header = h("div", { class: "summary" });
  const emptyState = h("div", { id: "empty-state", class: "card" });
  const [resultSections, body] = [
    h("div", { class: "sections" }),
    h("div", { class: "sections", hidden: true }),
  ];
  body.append(emptyState, resultSections);
  main.append(header, body);
  let page = null;

  startPolling(async () => {
    const learner = await getJson(
      getLearnerPath(name),
      { policies: false },
      LOOKUP_TIMEOUT_MS,
    ).catch(ignoreNotFound);
    if (!learner) {
      body.hidden = true;
      return patchChildren(header, renderNotFound(name));
    }
    // The learner was deleted and recreated under the same name.
    if (page && page.createdAt !== learner.created_at) return location.reload();
    page ??= await createSections(learner);
    patchChildren(header, renderSummary(learner, page.mdp));
    const emptyReason = getEmptyStateMessage(learner);
    patchChildren(emptyState, emptyReason && renderEmptyState(emptyReason));
    [body.hidden, emptyState.hidden, resultSections.hidden] = [
      false,
      !emptyReason,
      Boolean(emptyReason),
    ];
    for (const section of [...(emptyReason ? [] : page.sections), page.batches])
      section.update(learner);
  });

  async function createSections(learner) {
    const spec = await getJson(`mdps/${learner.mdp}`, { transitions: false });
    const hasTables = await canListStates(learner, spec);
    const mdp = { ...spec, displaySpaces: hasTables ? createDisplaySpaces(spec) : null };
    const sections = [
      hasTables && createMapsSection,
      createProgressSection,
      createComparisonSection,
      hasTables ? createQTableSection : createNoTablesSection,
    ]
      .filter(Boolean)
      .map((createSection) => createSection(learner, mdp));
    const batches = createBatchesSection(learner);
    resultSections.append(...sections.map((section) => section.element));
    body.append(batches.element);
    return { mdp, sections, batches, createdAt: learner.created_at };
  }
}

/** The limit on a table's size is a setting of the service, so ask it unless the spec decides. */
async function canListStates({ name, algorithm }, { states }) {
  if (algorithm !== "fitted_q") return true;
  if (states.dimensions?.some(({ continuous }) => continuous)) return false;
  try {
    return Boolean(await getJson(`${getLearnerPath(name)}/policy`, { limit: 1 }));
  } catch (error) {
    if (error.status === 422) return false;
    throw error;
  }
}

const createNoTablesSection = () => ({
  element: h(
    "p",
    { id: "no-tables", class: "muted" },
    "These states cannot be listed, so there is no map or table. For a state's action values, ",
    ["call ", h("code", {}, "act"), " with ", h("code", {}, "include_q"), "."],
  ),
  update() {},
});

const renderNotFound = (name) => [
  h("h1", {}, name),
  h("p", {}, "No learner has this name. ", h("a", { href: "./" }, "See those that exist"), "."),
];
