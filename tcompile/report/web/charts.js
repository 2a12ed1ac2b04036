"use strict";
// Drawing: elements, units, the two charts and the joint graph. `report.js` links them.

const SVG_TAGS = new Set(["svg", "g", "rect", "text", "path", "line", "circle", "title"]);

/** Children that are strings become text nodes, so nothing is ever parsed as HTML. */
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS(document.getElementById("memory").namespaceURI, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[step]}`.trim();
}
const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB", "PB"]);
const count = (number) => scaled(number, ["", "k", "M", "G", "T", "P"]);
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const most = (items, value) => items.reduce((top, item) => Math.max(top, value(item)), 0);
const traffic = (kernel) => kernel.bytes_read + kernel.bytes_written;
const label = (x, y, text, anchor = "middle", kind = "faint") =>
  make("text", { x, y, "text-anchor": anchor, class: kind }, text);

function drawMemory(svg, graph, kernels, linkKernel) {
  const left = 58, top = 12, width = Math.max(svg.clientWidth, 300) - left - 12, height = 104;
  const y = (bytes) => top + height * (1 - bytes / (graph.peak_bytes || 1));
  const step = width / Math.max(kernels.length, 1), parts = [];
  for (const bytes of [0, graph.peak_bytes / 2, graph.peak_bytes]) {
    parts.push(make("line", { class: "grid", x1: left, x2: left + width, y1: y(bytes), y2: y(bytes) }));
    parts.push(label(left - 6, y(bytes) + 4, size(bytes), "end"));
  }
  kernels.forEach((kernel, n) => {
    const bar = make("rect", {
      class: `mark ${kernel.half}`, x: left + n * step, width: step > 4 ? step - 1 : step,
      y: y(kernel.live_bytes), height: y(0) - y(kernel.live_bytes),
    }, make("title", {}, `${kernel.id} ${kernel.name}: ${size(kernel.live_bytes)} held`));
    parts.push(linkKernel(bar, kernel));
  });
  const cut = left + graph.forward.length * step, base = top + height + 14;
  parts.push(label((left + cut) / 2, base, "forward"));
  if (graph.backward.length) {
    parts.push(make("line", { class: "cut", x1: cut, x2: cut, y1: 2, y2: base }));
    parts.push(label(cut + 5, base, `${size(graph.saved_bytes)} saved`, "start", "on-cut"));
    parts.push(label(Math.max((cut + left + width) / 2, cut + 150), base, "backward"));
  }
  svg.replaceChildren(...parts);
}

/** Each kernel stands at its estimate, which is on a roof by construction. Area is time. */
function drawRoofline(svg, machine, kernels, linkKernel) {
  const left = 58, top = 12, width = Math.max(svg.clientWidth, 300) - left - 16, height = 104;
  const shown = kernels.filter((kernel) => kernel.flops > 0 && traffic(kernel) > 0);
  const low = -2, high = 4, rate = machine.bytes_per_second;
  const floor = Math.log10(rate) + low, ceiling = Math.log10(machine.half_matmul_flops_per_second) + 0.2;
  const clamp = (share) => Math.min(Math.max(share, 0), 1);
  const x = (intensity) => left + width * clamp((Math.log10(intensity) - low) / (high - low));
  const y = (flops) => top + height * clamp((ceiling - Math.log10(flops)) / (ceiling - floor));
  const parts = [], base = top + height + 14;
  for (let power = low; power <= high; power++) {
    const at = x(10 ** power);
    parts.push(make("line", { class: "grid", x1: at, x2: at, y1: top, y2: top + height }));
    if (power < high - 1) parts.push(label(at, base, count(10 ** power)));
  }
  parts.push(label(left + width, base, "FLOPs per byte", "end"));
  for (let power = Math.ceil(floor); power <= ceiling; power++) {
    parts.push(label(left - 6, y(10 ** power) + 4, `${count(10 ** power)}/s`, "end"));
  }
  const roofs = new Map([[machine.half_matmul_flops_per_second, "tensor cores"], [machine.flops_per_second, "float32"]]);
  for (const [peak, name] of roofs) {
    const d = `M${left},${y(rate * 10 ** low)} L${x(peak / rate)},${y(peak)} H${left + width}`;
    parts.push(make("path", { class: "roof", d }), label(left + width - 3, y(peak) + 12, name, "end"));
  }
  const slowest = most(shown, (kernel) => kernel.estimated_seconds);
  for (const kernel of shown.sort((a, b) => b.estimated_seconds - a.estimated_seconds)) {
    const dot = make("circle", {
      class: `mark ${kernel.half}`, cx: x(kernel.flops / traffic(kernel)),
      cy: y(kernel.flops / kernel.estimated_seconds), r: 2.5 + 6 * Math.sqrt(kernel.estimated_seconds / slowest),
    }, make("title", {}, `${kernel.id} ${kernel.name}: ${duration(kernel.estimated_seconds)}, bound by ${kernel.bound_by}`));
    parts.push(linkKernel(dot, kernel));
  }
  svg.replaceChildren(...parts);
}

/** A row for each operator that the user called: its forward nodes, and its derivative's. */
function rowsOf(graph) {
  const rows = new Map();
  graph.nodes.forEach((node, number) => {
    if (!node.halves.length || node.is_constant) return;
    const key = node.call ?? `node ${number}`;
    if (!rows.has(key)) {
      rows.set(key, { op: node.op.replace(/( backward)+$/, ""), node, forward: [], backward: [], again: [], saved: [] });
    }
    const row = rows.get(key), late = node.halves.includes("backward");
    const side = node.is_gradient || (node.call === null && !node.halves.includes("forward")) ? "backward" : "forward";
    row[side].push(number);
    if (side === "forward" && late) row.again.push(number);
    Object.assign(node, { row, side });
  });
  for (const entry of graph.saved) if (!entry.is_input) graph.nodes[entry.node].row?.saved.push(entry);
  // An operator with no forward node of its own goes just before the row that feeds its derivative.
  const ordered = [...rows.values()].filter((row) => row.forward.length);
  for (const row of [...rows.values()].filter((row) => !row.forward.length)) {
    const feeders = row.backward.flatMap((n) => graph.nodes[n].inputs).map((n) => graph.nodes[n]);
    const places = feeders.filter((node) => node.side === "backward").map((node) => ordered.indexOf(node.row));
    ordered.splice(Math.min(ordered.length, ...places.filter((place) => place >= 0)), 0, row);
  }
  return ordered;
}

/** The longest run of equal stretches that begins at `start`: their length, and how many there are. */
function repeatAt(keys, next, start) {
  let best = { period: 1, times: 1 };
  for (let other = next[start], tries = 0; other !== undefined && tries < 64; other = next[other], tries++) {
    const period = other - start;
    let length = 0;
    while (other + length < keys.length && keys[start + length] === keys[other + length]) length++;
    const times = 1 + Math.floor(length / period);
    if (times > 1 && period * (times - 1) > best.period * (best.times - 1)) best = { period, times };
    if (other + length >= keys.length) break;
  }
  return best;
}

/** Equal layers are shown once. The rows of the first stand for those of the others too. */
function folded(graph, rows) {
  const keys = rows.map((row) => [row.op, row.node.file, row.node.line, row.node.type, row.saved.length].join());
  const next = [], latest = new Map(), shown = [];
  keys.forEach((key, n) => {
    if (latest.has(key)) next[latest.get(key)] = n;
    latest.set(key, n);
  });
  for (let start = 0; start < rows.length;) {
    const { period, times } = repeatAt(keys, next, start);
    if (period * (times - 1) < 8) {
      shown.push(rows[start++]);
      continue;
    }
    const first = rows.slice(start, start + period);
    Object.assign(first[0], { period, times });
    rows.slice(start + period, start + period * times).forEach((row, n) => {
      const twin = first[n % period];
      for (const number of [...row.forward, ...row.backward]) graph.nodes[number].standIn = twin;
      for (const side of ["forward", "backward", "again"]) twin[side].push(...row[side]);
    });
    shown.push(...first);
    start += period * times;
  }
  return shown;
}

const VIEWS = new Set(["reshape", "permute", "expand", "slice", "flip", "window"]);

function drawGraph(pane, graph, link) {
  const rows = folded(graph, rowsOf(graph)), pitch = 26, top = 36, tall = 19, margin = 34, gap = 46;
  const width = Math.max(pane.clientWidth, 340), middle = width / 2, wide = middle - margin - gap;
  const lefts = { forward: margin, backward: middle + gap };
  const edges = new Map(), boxes = [], frames = [];
  let height = top;
  for (const row of rows) {
    if (row.times) {
      frames.push(make("rect", { class: "layer", x: 2, y: height - 11, width: width - 4, height: (row.period + 1) * pitch - 2, rx: 6 }),
        label(margin, height + 6, `${row.times} equal layers, shown once`, "start"));
      height += pitch;
    }
    row.y = height;
    height += pitch;
  }
  const saved = new Set(graph.saved.map((entry) => entry.node));
  const recomputed = new Set(graph.recomputed.flatMap((entry) => entry.nodes));

  function connect(from, to, isSaved) {
    const a = (from.standIn ?? from.row).y, b = (to.standIn ?? to.row).y;
    if (isSaved) {
      const end = lefts.backward, start = middle + 24;
      edges.set(`M${start},${a} C${end},${a} ${start},${b} ${end},${b}`, "crossing");
    } else if (from.side === to.side && a !== b) {
      const x = lefts[to.side], isForward = to.side === "forward", reach = Math.abs(a - b) / pitch;
      const side = isForward ? x : x + wide, out = side + (isForward ? -1 : 1) * Math.min(8 + 7 * Math.sqrt(reach), 42);
      edges.set(reach === 1 ? `M${x + wide / 2},${a} V${b}` : `M${side},${a} C${out},${a} ${out},${b} ${side},${b}`, to.side);
    }
  }
  for (const node of graph.nodes) {
    // What no input leads to, such as a causal mask, would have an edge to every layer.
    node.varies = !node.halves.length || node.inputs.some((number) => graph.nodes[number].varies);
    for (const number of node.row ? node.inputs : []) {
      const from = graph.nodes[number];
      if (!from.row || (from.standIn && node.standIn) || !(from.varies || saved.has(number))) continue;
      connect(from, node, false);
      if (saved.has(number) && node.halves.includes("backward")) connect(from, node, true);
    }
  }
  for (const row of rows) {
    const again = row.again.some((n) => recomputed.has(n));
    for (const side of ["forward", "backward"]) {
      const nodes = side === "forward" ? row.forward : [...row.again, ...row.backward];
      if (!nodes.length) continue;
      const name = side === "forward" ? row.op : (again ? "↻ " : "") + row.op + (row.backward.length ? "′" : "");
      const room = Math.floor((wide - 8) / 6.4), isView = nodes.every((n) => VIEWS.has(graph.nodes[n].primitive));
      // A chunked loss computes its derivative during the forward.
      const isEarly = side === "backward" && row.backward.some((n) => graph.nodes[n].halves.includes("forward"));
      boxes.push(link(make("g", { class: `op ${side}${isView ? " is-view" : ""}` },
        make("rect", { x: lefts[side], y: row.y - tall / 2, width: wide, height: tall, rx: 4 }),
        label(lefts[side] + wide / 2, row.y + 4, name.length > room ? `${name.slice(0, room - 1)}…` : name, "middle", ""),
        make("title", {}, `${name}: ${graph.nodes[nodes.at(-1)].type}`)), nodes, isEarly ? null : side));
    }
    if (!row.saved.length) continue;
    edges.set(`M${margin + wide},${row.y} H${middle}`, "crossing");
    boxes.push(link(make("g", { class: "pill" },
      make("rect", { x: middle - 26, y: row.y - 8, width: 52, height: 16, rx: 8 }),
      label(middle, row.y + 3.5, size(sum(row.saved, (entry) => entry.bytes)), "middle", ""),
      make("title", {}, row.saved.map((entry) => `${entry.type}: ${entry.reason}`).join("\n"))),
    row.saved.map((entry) => entry.node), "forward"));
  }
  pane.replaceChildren(make("svg", { width, height }, frames,
    label(margin + wide / 2, 16, "forward"), label(lefts.backward + wide / 2, 16, "backward"),
    graph.backward.length ? [label(middle, 16, "the cut", "middle", "on-cut"),
      make("line", { class: "cut", x1: middle, x2: middle, y1: 22, y2: height })] : [],
    [...edges].map(([d, kind]) => make("path", { class: `edge ${kind}`, d })), boxes));
}
