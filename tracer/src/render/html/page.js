// What the charts share: the report's data, the theme, sizes and the tooltip.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const root = document.documentElement;

// Strings among the children become text nodes, so a job's own text is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function swatch(colourName, isLine) {
  const made = element("i", isLine ? "swatch line" : "swatch");
  made.style.background = `var(--${colourName})`;
  return made;
}

const unitFor = (bytes) => data.units.findLast((unit) => unit.bytes <= bytes) ?? data.units[0];

function size(bytes) {
  const unit = unitFor(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.decimals)} ${unit.name}`;
}

// Each row is a label, a value and perhaps a swatch.
function showTip(event, rows) {
  const tip = byId("tip");
  tip.replaceChildren(
    ...rows.map(([label, value, mark = ""]) => element("div", "", element("span", "", mark, label), element("b", "", value))),
  );
  tip.hidden = false;
  const place = (at, length, room) => `${Math.max(4, at + 14 + length > room ? at - 14 - length : at + 14)}px`;
  tip.style.left = place(event.clientX, tip.offsetWidth, root.clientWidth);
  tip.style.top = place(event.clientY, tip.offsetHeight, root.clientHeight);
}

function hideTip() {
  byId("tip").hidden = true;
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
  dispatchEvent(new Event("theme"));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
byId("theme").onclick = () => setTheme(root.dataset.theme === "light");
setTheme(prefersDark.matches);
