"use strict";
// User text is inserted only as text nodes, never as markup.
const PAGE_SIZE = 25;
const getElement = (id) => document.getElementById(id);
const { judges, rows } = JSON.parse(getElement("disagreement-rows").textContent);
let shownCount = PAGE_SIZE;

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child));
  return node;
}

const formatValue = (value) => String(typeof value === "number" ? +value.toFixed(2) : value);
const getGoldLevel = (row) => String(typeof row.gold === "number" ? Math.round(row.gold) : row.gold);
const formatVerdict = (verdict) => formatValue(verdict.score ?? verdict.label ?? "no verdict");
const renderSection = (title, text) => createElement("div", "", createElement("h4", "", title), createElement("p", "", text));

function renderRow(row) {
  const verdicts = Object.entries(row.judges);
  const chips = verdicts.map(([name, verdict]) =>
    createElement("span", verdict.differs ? "chip differs" : "chip", `${name}: ${formatVerdict(verdict)}`));
  const votes = Object.entries(row.votes).map(([rater, vote]) => `${rater}: ${formatValue(vote)}`);
  const critique = row.feedback && row.feedback_source === "model"
    ? `${row.feedback} (written by a model)` : row.feedback;
  const sections = verdicts.map(([name, verdict]) => {
    const confidence = verdict.confidence === null ? "" : `, ${Math.round(100 * verdict.confidence)}% confidence`;
    return renderSection(`${name}: ${formatVerdict(verdict)}${confidence}`, verdict.feedback);
  });
  return createElement("details", "card",
    createElement("summary", "",
      createElement("span", "preview", (row.texts.Input ?? row.texts.Response ?? row.id).slice(0, 200)),
      createElement("span", "chips", createElement("span", "chip gold", `label: ${formatValue(row.gold)}`), ...chips)),
    createElement("p", "muted", `${row.id} · ${row.rubric}`),
    createElement("div", "texts", ...Object.entries(row.texts).map(([name, text]) => renderSection(name, text))),
    createElement("div", "verdicts",
      renderSection(`Label: ${formatValue(row.gold)}`, [votes.join(", "), critique].join("\n").trim()),
      ...sections));
}

function matchesFilters(row, words) {
  const [judge, rubric, gold] = ["judge", "rubric", "gold"].map((id) => getElement(id).value);
  const critiques = Object.values(row.judges).map((verdict) => verdict.feedback);
  row.text ??= [row.id, row.feedback, ...Object.values(row.texts), ...critiques].join("\n").toLowerCase();
  return (!judge || row.judges[judge].differs) && (!rubric || row.rubric === rubric)
    && (!gold || getGoldLevel(row) === gold) && words.every((word) => row.text.includes(word));
}

function renderList(offset) {
  const words = getElement("search").value.toLowerCase().split(/\s+/);
  const matchingRows = rows.filter((row) => matchesFilters(row, words));
  shownCount = offset + PAGE_SIZE;
  getElement("rows")[offset ? "append" : "replaceChildren"](...matchingRows.slice(offset, shownCount).map(renderRow));
  getElement("count").textContent = `${matchingRows.length} of ${rows.length}`;
  getElement("more").hidden = matchingRows.length <= shownCount;
}

const filterOptions = { judge: judges, rubric: rows.map((row) => row.rubric), gold: rows.map(getGoldLevel).sort() };
for (const [id, values] of Object.entries(filterOptions)) {
  getElement(id).append(...[...new Set(values)].map((value) => new Option(value, value)));
  getElement(id).hidden = getElement(id).length < 3;
}
document.querySelector(".filters").addEventListener("input", () => renderList(0));
getElement("more").addEventListener("click", () => renderList(shownCount));
renderList(0);

const tabs = [...document.querySelectorAll(".tabs button")];
function selectTab(selectedIndex) {
  document.querySelectorAll(".rubric").forEach((rubric, index) => { rubric.hidden = index !== selectedIndex; });
  tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === selectedIndex));
}
tabs.forEach((tab, index) => tab.addEventListener("click", () => selectTab(index)));
if (tabs.length) {
  tabs[0].parentNode.hidden = false;
  selectTab(0);
}
