// Policy and value maps, side by side for each panel.

import { ActionStyles } from "./action-styles.js";
import { getJson, getLearnerPath } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { formatSentence } from "./format.js";
import { renderMapControls } from "./map-controls.js";
import { buildGrids } from "./map-grid.js";
import { MapView } from "./map-view.js";
import { Plot } from "./plots.js";
import { buildPolicyFigure, getGreedyActions, renderPolicyLegend } from "./policy-map.js";
import { SectionLoader } from "./polling.js";
import { computeExtent } from "./scales.js";
import { fetchStates } from "./states.js";
import { buildValueFigure, renderValueLegend } from "./value-map.js";
import { renderCard, renderEmptyState, renderNotice } from "./widgets.js";

const NO_MAP_MESSAGE =
  "There is no map, since these states are names with no order. " +
  "States that are numbers, or have dimensions, get one.";

export function createMapsSection(learner, mdp) {
  const space = mdp.displaySpaces.states;
  if (!space || (space.isFlat && space.dimensions[0].labels)) {
    return { element: h("p", { id: "no-map", class: "muted" }, NO_MAP_MESSAGE), update() {} };
  }
  const actionStyles = new ActionStyles(mdp.displaySpaces.actions);
  const view = new MapView(mdp, actionStyles);
  const [controls, message] = [h("div", { class: "controls" }), h("div")];
  // For a fixed policy, argmax Q is the best one-step deviation, not the policy's own action.
  const policyColumn = new MapColumn(
    "policy",
    learner.evaluates ? "Best first action" : "Greedy policy",
  );
  const valueColumn = new MapColumn("values", "State value");
  const columns = h(
    "div",
    { class: view.roles.y === null ? "columns one-dimensional" : "columns", hidden: true },
    mdp.displaySpaces.actions.size > 1 && policyColumn.element,
    valueColumn.element,
  );
  const loader = new SectionLoader(fetchData, render);
  if (view.selectedIndices) renderControls();

  async function fetchData() {
    if (!view.selectedIndices) {
      const { middle } = await getJson(`${getLearnerPath(learner.name)}/choices`, {
        visited: true,
        limit: 1,
      });
      if (middle === null) return { states: [] };
      view.selectedIndices = view.getCoordinates({ index: middle });
      renderControls();
    }
    return fetchStates(learner, mdp, view.buildQuery());
  }

  function render({ states, actions, withheldReason }) {
    columns.hidden = !states.length;
    patchChildren(
      message,
      !states.length && renderEmptyState("None of these states has data yet."),
    );
    if (!states.length) return;
    const [grids, greedyActions] = [buildGrids(states, view), getGreedyActions(states)];
    const values = states.map(({ value }) => value);
    const extent = computeExtent(values);
    policyColumn.show(
      greedyActions.length ? grids : [],
      renderPolicyLegend(states, greedyActions, actions, actionStyles),
      (grid, ...size) => buildPolicyFigure(grid, greedyActions, actions, actionStyles, ...size),
    );
    if (withheldReason)
      valueColumn.show([], renderNotice(formatSentence(`withheld: ${withheldReason}`)));
    else
      valueColumn.show(grids, renderValueLegend(values, extent), (grid, ...size) =>
        buildValueFigure(grid, extent, ...size),
      );
  }

  function renderControls() {
    const focusedId = controls.contains(document.activeElement) && document.activeElement.id;
    const onChange = () => {
      view.saveToUrl();
      renderControls();
      loader.refresh();
    };
    controls.replaceChildren(...renderMapControls(view, onChange));
    if (focusedId) document.getElementById(focusedId)?.focus();
  }

  return {
    element: renderCard("maps", "Maps", controls, loader.notice, message, columns),
    update: ({ version }) => loader.refreshIfChanged(version),
  };
}

/** A column of policy or value maps: a legend, and one plot per panel. */
class MapColumn {
  #title;
  #legend = h("div");
  #panels = h("div", { class: "panels" });
  #plots = [];

  constructor(id, title) {
    this.#title = title;
    this.element = h(
      "div",
      { id },
      h("div", { class: "map-header" }, h("h3", {}, title), this.#legend),
      this.#panels,
    );
  }

  show(grids, legend, buildFigure) {
    patchChildren(this.#legend, legend);
    for (const unusedPlot of this.#plots.splice(grids.length)) {
      unusedPlot.element.parentElement.remove();
      unusedPlot.remove();
    }
    grids.forEach((grid, index) => {
      const plot = (this.#plots[index] ??= this.#addPlot());
      patchChildren(plot.element.previousSibling, grid.title);
      // Make cells square, within bounds on the panel's aspect ratio.
      const aspectRatio = grid.columns.length / grid.rows.length;
      plot.element.style.aspectRatio = Math.min(
        Math.max(aspectRatio, grids.length > 1 ? 1.4 : 1),
        2.4,
      );
      plot.show((width, height) => buildFigure(grid, width, height));
    });
  }

  #addPlot() {
    const plot = new Plot(
      `${this.#title}, as a map. The table of action values has the same data.`,
    );
    this.#panels.append(h("figure", {}, h("figcaption"), plot.element));
    return plot;
  }
}
