// Draws page.html. A name from the profile only ever goes into `textContent` or `title`.
"use strict";

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const nodes = [];

function link(node, parent) {
  node.parent = parent;
  node.path = parent?.parent ? `${parent.path}.${node.name}` : node.name;
  if (node.isLeaf) node.kind = node.operators ? "step" : "operator";
  else node.kind = node.count || node.host || !parent ? "scope" : "module";
  nodes.push(node);
  for (const child of node.children) link(child, node);
}

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function seconds(time) {
  if (time < 1e-3) return `${(time * 1e6).toFixed(1)} µs`;
  return time < 1 ? `${(time * 1e3).toFixed(2)} ms` : `${time.toFixed(2)} s`;
}
const percent = (share, digits) => `${(share * 100).toFixed(digits)}%`;
const giga = rate => (rate / 1e9).toFixed(1);

function details(node) {
  const share = percent(node.time / data.root.time, 1);
  const host = node.host && `own host time ${seconds(node.host)}`;
  const lines = [node.path, `${seconds(node.time)}, ${share}`, host];
  return [...lines, node.source, node.modules, node.operators].filter(Boolean).join("\n");
}

function drawFlame(focus) {
  const flame = byId("flame"), rowHeight = 22;
  let rows = 0;
  function bar(node, row, left, width) {
    const button = add(flame, "button", {class: node.kind, title: details(node)}, node.name);
    Object.assign(button.style, {top: `${row * rowHeight}px`, left: `${left}%`, width: `${width}%`});
    button.onclick = () => drawFlame(node);
    rows = Math.max(rows, row + 1);
  }
  function below(node, row, left) {
    const width = focus.time ? 100 * node.time / focus.time : 100;
    if (width < 0.05) return;
    bar(node, row, left, width);
    for (const child of focus.time ? node.children : []) {
      below(child, row + 1, left);
      left += 100 * child.time / focus.time;
    }
  }
  flame.replaceChildren();
  const above = [];
  for (let node = focus.parent; node; node = node.parent) above.unshift(node);
  above.forEach((node, row) => bar(node, row, 0, 100));
  below(focus, above.length, 0);
  flame.style.height = `${rows * rowHeight}px`;
}

// A logarithmic axis that covers these values, with a tick at each power of ten.
function axis(values, start, end) {
  const powers = values.map(Math.log10);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b)) + 0.1);
  const place = value => start + (end - start) * (Math.log10(value) - low) / (high - low);
  const ticks = Array.from({length: high - low + 1}, (_, n) => Number(`1e${low + n}`));
  return {place, ticks, low: ticks[0], high: ticks.at(-1)};
}

function drawRoofline() {
  const svg = byId("roofline"), [left, right, top, bottom] = [56, 1110, 10, 262];
  const points = nodes.filter(node => node.isLeaf && node.flops > 0 && node.bytes > 0 && node.time);
  const intensity = node => node.flops / node.bytes, speed = node => node.flops / node.time / 1e9;
  const peaks = Object.entries(data.roofline?.flops ?? {}).map(([bits, rate]) => [bits, rate / 1e9]);
  const x = axis([1, 50, ...points.map(intensity)], left, right);
  const y = axis([10, ...points.map(speed), ...peaks.map(([, rate]) => rate)], bottom, top);
  for (const tick of x.ticks) {
    add(svg, "line", {x1: x.place(tick), x2: x.place(tick), y1: top, y2: bottom});
    add(svg, "text", {x: x.place(tick), y: bottom + 14, "text-anchor": "middle"}, tick);
  }
  for (const tick of y.ticks) {
    add(svg, "line", {x1: left, x2: right, y1: y.place(tick), y2: y.place(tick)});
    add(svg, "text", {x: left - 6, y: y.place(tick) + 4, "text-anchor": "end"}, tick);
  }
  add(svg, "text", {x: (left + right) / 2, y: bottom + 32, "text-anchor": "middle"}, "FLOPs per byte");
  add(svg, "text", {transform: "translate(12 136) rotate(-90)", "text-anchor": "middle"}, "GFLOP/s");

  function roof(from, to, label, attributes = {}) {
    const [[x1, y1], [x2, y2]] = [from, to].map(([a, b]) => [x.place(a), y.place(b)]);
    if (x2 <= x1) return;
    add(svg, "polyline", {points: `${x1},${y1} ${x2},${y2}`, ...attributes});
    const isLevel = y1 === y2, turn = Math.atan2(y2 - y1, x2 - x1) * 180 / Math.PI;
    const transform = isLevel ? `translate(${x2} ${y2})` : `translate(${x1} ${y1}) rotate(${turn})`;
    add(svg, "text", {transform, x: isLevel ? -4 : 8, y: -4, "text-anchor": isLevel ? "end" : "start"}, label);
  }
  if (data.roofline) {
    const bandwidths = Object.values(data.roofline.bandwidths).map(rate => rate / 1e9);
    const [cache, memory] = [Math.max(...bandwidths), Math.min(...bandwidths)];
    const highest = Math.max(...peaks.map(([, rate]) => rate));
    for (const [bits, rate] of peaks)
      roof([Math.max(x.low, rate / cache), rate], [x.high, rate], `${bits}-bit peak`);
    for (const [name, rate] of Object.entries({cache, memory})) {
      const [from, to] = [Math.max(x.low, y.low / rate), Math.min(x.high, highest / rate)];
      roof([from, from * rate], [to, to * rate], `${name}, ${rate.toFixed(0)} GB/s`, {class: name});
    }
  }
  const longest = points.reduce((time, node) => Math.max(time, node.time), 0);
  for (const node of points.sort((a, b) => b.time - a.time)) {
    const [cx, cy] = [x.place(intensity(node)), y.place(speed(node))];
    const r = 3 + 9 * Math.sqrt(node.time / longest);
    add(add(svg, "circle", {cx, cy, r, class: node.kind}), "title", {}, details(node));
  }
}

const rate = amount => node => node.isLeaf ? node[amount] / node.own : 0;
// A heading, a node's value, and how a number is spelled.
const columns = [
  ["name", node => node.path + (node.host ? " (host)" : "")],
  ["time", node => node.own, seconds],
  ["share", node => node.own / data.root.time, share => percent(share, 1)],
  ["count", node => node.count, String],
  ["GFLOP/s", rate("flops"), giga],
  ["GB/s", rate("bytes"), giga],
  ["roofline", rate("floor"), share => percent(share, 0)],
  ["source", node => node.source.split(", ")[0]],
];

function drawTable(sorted, descending) {
  const [headings, rows] = [byId("headings"), byId("rows")];
  headings.replaceChildren();
  rows.replaceChildren();
  for (const column of columns) {
    const [name, , spell] = column, cell = add(headings, "th", spell ? {} : {class: "words"});
    if (column === sorted) cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    add(cell, "button", {}, name).onclick =
      () => drawTable(column, column === sorted ? !descending : Boolean(spell));
  }
  const [, key, isNumber] = sorted;
  const compare = (a, b) => isNumber ? a - b : a.localeCompare(b, "en", {numeric: true});
  const order = (a, b) => compare(key(a), key(b)) * (descending ? -1 : 1);
  for (const node of nodes.filter(node => node.own).sort(order)) {
    const row = add(rows, "tr", {title: details(node)});
    for (const [, value, spell] of columns) {
      if (spell) add(row, "td", {}, value(node) ? spell(value(node)) : "");
      else add(row, "td", {class: "words"}, value(node));
    }
  }
}

link(data.root, null);
document.title = byId("title").textContent = data.title;
byId("total").textContent = `${seconds(data.root.time)} in all`;
byId("caption").textContent = data.caption;
drawFlame(data.root);
drawRoofline();
drawTable(columns[1], true);
