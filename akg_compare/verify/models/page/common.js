"use strict";

const data = JSON.parse(document.querySelector("#data").textContent);
const columnOf = Object.fromEntries(data.columns.map(({ title }, at) => [title, at]));
// content.py packs the rows. What follows the cells is unpacked only when it is shown.
const inOrder = data.rows.map((packed, position) => {
  const cells = packed.slice(2, packed.indexOf("\n")).split("\t");
  const [name, status] = cells;
  const tone = status.startsWith("only_") ? "lone" : packed[0] === "1" ? "passes" : "fails";
  return { position, packed, cells, name, status, tone, matches: true };
});
const worstFirst = data.worstFirst.map((position) => inOrder[position]);
const problemsOf = (row) => row.packed.split("\n")[1].split("\t").filter(Boolean);
const detailsOf = (row) => row.packed.split("\n").slice(2).map((line) => line.split("\t"));

const find = (selector, part = document) => part.querySelector(selector);
const cellOf = (row, title) => row.cells[columnOf[title]];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const grouped = (count) => count.toLocaleString("en");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

const figuresOf = (row) =>
  data.columns.map(({ title }, at) => [title, row.cells[at]]).slice(2).filter(([, text]) => text);

// The one way in which text enters the page: `append` never reads a string as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

function numberIn(text) {
  const bare = text.replaceAll(",", "").replace("%", "").replace("inf", "Infinity");
  if (bare[0] === "<") return Number(bare.slice(1)) / 2;
  if (bare[0] === ">") return (Number(bare.slice(1)) + 100) / 2;
  // Errors of 64-bit integers are exact, and a Number would round them.
  return /^\d{16,}$/.test(bare) ? BigInt(bare) : bare ? Number(bare) : NaN;
}

// The lowest of 1, 2, 5, 10, 20 and so on that is not below `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

// `textAt` takes the pointer's place in the element, as shares of its width and height.
function explainOnHover(element, textAt) {
  const tip = find("#tip");
  element.addEventListener("pointermove", (event) => {
    tip.textContent = textAt(...placeIn(element, event));
    tip.hidden = !tip.textContent;
    styled(tip, { left: 0, top: 0 });
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);
    const below = event.clientY + 18;
    const top = below + tip.offsetHeight < innerHeight ? below : below - tip.offsetHeight - 30;
    styled(tip, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
  });
  element.addEventListener("pointerleave", () => (tip.hidden = true));
}

function placeIn(element, event) {
  const { left, top, width, height } = element.getBoundingClientRect();
  const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
  return shares.map((share) => clamp(share, 0, 1 - 1e-9));
}
