// Every linked element stands for some nodes of the joint graph. A click lights all that share one.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const baseName = (file) => file.split(/[\\/]/).pop();
const where = (entry) => (entry.file ? `${baseName(entry.file)}:${entry.line}` : "");
const tokens = (comment) => new RegExp(
  `(${comment}.*)|` + /("[^"\n]*"|'[^'\n]*'|\b\d[\d._]*(?:e-?\d+)?)|/.source +
  /\b(def|class|return|import|from|as|for|in|if|elif|else|while|with|and|or|not|lambda|int|float|double|const|void|static)\b/.source,
  "g");
const PYTHON = tokens("#"), C = tokens("//");
const total = (kernel) => kernel.times * kernel.estimated_seconds;
let graph, kernels, distinct, links, picked = null;

function highlighted(code, language = PYTHON) {
  const parts = [];
  let end = 0;
  for (const match of code.matchAll(language)) {
    const kind = match[1] ? "comment" : match[2] ? "literal" : "keyword";
    parts.push(code.slice(end, match.index), make("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, code.slice(end)];
}

/** `half` tells a node's forward from its recomputation; null is both. */
function link(element, nodes, half = null, kernel = null) {
  const entry = { element, nodes, half, kernel };
  links.push(entry);
  element.classList.add("link");
  element.setAttribute("tabindex", element instanceof SVGElement ? -1 : 0);
  element.addEventListener("click", () => pick(picked === entry ? null : entry));
  element.addEventListener("keydown", (event) => event.key === "Enter" && pick(entry));
  return element;
}
const linkKernel = (element, kernel) => link(element, kernel.first.allNodes, kernel.half, kernel.first);

function pick(entry) {
  picked = entry;
  const chosen = new Set(entry?.nodes), firsts = new Map();
  // A whole training step has its derivatives in the forward graph.
  const sameHalf = (other) => !graph.backward.length || !entry.half || !other.half || entry.half === other.half;
  for (const other of links) {
    const lit = entry !== null && (entry.kernel && other.kernel
      ? entry.kernel === other.kernel
      : sameHalf(other) && other.nodes.some((node) => chosen.has(node)));
    other.element.classList.toggle("lit", lit);
    other.element.classList.toggle("picked", other === entry);
    const pane = lit && other.element.closest(".pane");
    if (pane && !firsts.has(pane) && other.element.getClientRects().length) firsts.set(pane, other.element);
  }
  document.body.classList.toggle("selecting", entry !== null);
  for (const [pane, element] of firsts) if (!pane.contains(entry.element)) reveal(pane, element);
  byId("detail").replaceChildren(make("div", {}, entry === null ? overview() : entry.kernel ? aboutKernel(entry.kernel) : aboutNodes(entry.nodes)));
  byId("detail").scrollTo(0, 0);
}

function reveal(pane, element) {
  const top = element.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  if (top < 28 || top > pane.clientHeight - 28) pane.scrollTop += top - pane.clientHeight / 4;
}

const paragraph = (...parts) => make("p", {}, parts);
const aboutSaved = (entry) => paragraph(make("b", {}, size(entry.bytes)), ` ${entry.type} from ${entry.op} ${where(entry)}: `,
  make("span", { class: "faint" }, entry.reason));

function counted(items, key) {
  const groups = new Map();
  for (const item of items) groups.set(key(item), [item, (groups.get(key(item))?.[1] ?? 0) + 1]);
  return [...groups.values()];
}

function savedList(entries) {
  const groups = counted(entries.filter((entry) => !entry.is_input), (e) => [e.op, where(e), e.type, e.reason].join());
  groups.sort(([a, m], [b, n]) => b.bytes * n - a.bytes * m);
  return groups.length ? [make("h3", {}, "Saved for backward"), ...groups.map(([entry, n]) => {
    const line = aboutSaved(entry);
    if (n > 1) line.prepend(`${n} × `);
    return line;
  })] : [];
}

function overview() {
  const rewrites = counted(graph.rewrites, JSON.stringify).map(([note, n]) => paragraph(
    make("b", {}, note.name), `${n > 1 ? ` ×${n}` : ""} (${note.half}) ${where(note)} `, note.fired ? "fired" : `missed: ${note.reason}`));
  return [
    ...(rewrites.length ? [make("h3", {}, "Rewrites"), ...rewrites] : []),
    ...savedList(graph.saved),
    make("h3", {}, `Guards (${report.guards.length})`),
    make("pre", { class: "faint" }, report.guards.join("\n")),
  ];
}

/** A Triton module has its imports and helpers before the kernel. */
function kernelFirst(source) {
  const [imports, ...functions] = source.split(/\n+(?=@triton\.jit)/);
  return functions.length ? [functions.pop().trimEnd(), ...functions].join("\n\n") : imports;
}

function aboutKernel(kernel) {
  const built = kernel.registers === null ? "" :
    ` ${kernel.registers} registers, ${size(kernel.spill_bytes)} spilled, ${size(kernel.shared_bytes)} of shared memory.`;
  return [
    make("h3", { class: kernel.half }, make("span", { class: "id" }, kernel.id), ` ${kernel.name}`),
    paragraph(kernel.ops.join(", ")),
    make("p", { class: "faint" }, `Reads ${size(kernel.bytes_read)}, writes ${size(kernel.bytes_written)}, ${count(kernel.flops)} FLOPs. ` +
      `Estimate: ${duration(kernel.estimated_seconds)}, bound by ${kernel.bound_by}.${built}`),
    make("pre", {}, highlighted(kernelFirst(report.sources[kernel.source]) || "A library call: no source is generated.", kernel.kind === "c" ? C : PYTHON)),
  ];
}

function aboutNodes(numbers) {
  const chosen = new Set(numbers), saved = graph.saved.filter((entry) => chosen.has(entry.node));
  const kept = new Set(saved.map((entry) => entry.node));
  const text = numbers.filter((number, n) => !n || !graph.nodes[number].standIn).map((number) => {
    const node = graph.nodes[number], again = node.halves.includes("backward") && node.side === "forward";
    const remark = kept.has(number) ? "saved" : again ? "recomputed" : node.op;
    return `${node.name}: ${node.type} = ${node.primitive}(${node.arguments.join(", ")})  # ${remark}`;
  });
  return [...savedList(saved), make("h3", {}, "Primitives"), make("pre", {}, highlighted(text.join("\n")))];
}

function drawSource() {
  const key = (entry) => `${entry.line} ${entry.file}`, nodes = new Map();
  graph.nodes.forEach((node, number) => {
    if (node.is_constant) return;  // a constant is shared by all the lines that use it
    if (!nodes.has(key(node))) nodes.set(key(node), []);
    nodes.get(key(node)).push(number);
  });
  const saves = new Set(graph.saved.map(key)), breaks = new Map(report.breaks.map((found) => [key(found), found.reason]));
  const files = report.files.map((file) => make("div", {}, make("div", { class: "file", title: file.name }, baseName(file.name)),
    file.lines.map(([line, text], n) => {
      const here = key({ file: file.name, line });
      const row = make("div", { class: "line", "data-line": line }, make("span", { class: "number" }, `${line}`),
        make("code", { style: `--hang:${text.search(/\S|$/) + 4}ch` }, highlighted(text)));
      row.classList.toggle("gap", n > 0 && file.lines[n - 1][0] !== line - 1);
      row.classList.toggle("used", nodes.has(here));
      row.classList.toggle("saves", saves.has(here));
      row.classList.toggle("breaks", breaks.has(here));
      if (breaks.has(here)) row.title = `A graph break: ${breaks.get(here)}`;
      return nodes.has(here) ? link(row, nodes.get(here)) : row;
    })));
  byId("source").replaceChildren(make("div", {}, files.length ? files : make("h3", { class: "faint" }, "Only built-in layers were called.")));
  const first = byId("source").querySelector(".used");
  if (first) reveal(byId("source"), first);
}

/** Equal layers have equal launches. The first of each kind stands for all. */
function distinctKernels() {
  const firsts = new Map();
  for (const kernel of kernels) {
    const key = JSON.stringify([kernel.half, kernel.name, kernel.source, kernel.bytes_read, kernel.flops, kernel.lines, kernel.ops]);
    if (!firsts.has(key)) firsts.set(key, Object.assign(kernel, { times: 0, allNodes: [] }));
    kernel.first = firsts.get(key);
    kernel.first.times++;
    kernel.first.allNodes.push(...kernel.nodes);
  }
  return [...firsts.values()];
}

function drawKernels() {
  const slowest = most(distinct, total) || 1;
  const built = kernels.some((kernel) => kernel.registers !== null), cell = (text, attributes = {}) => make("td", attributes, text);
  for (const kernel of distinct) {
    const ops = kernel.ops.map((op) => op.replaceAll(" backward", "′")).join(" ");
    kernel.row = linkKernel(make("tr", { class: kernel.half },
      cell(kernel.times > 1 ? `${kernel.id} ×${kernel.times}` : kernel.id), make("td", { title: `${kernel.name}: ${ops}` }, ops, make("span", { class: "faint" }, `${ops && " · "}${kernel.name}`)),
      cell(size(traffic(kernel))), cell(count(kernel.flops)),
      built ? cell(`${kernel.registers ?? ""}`, kernel.spill_bytes ? { class: "spills", title: "It spills" } : {}) : [],
      cell(duration(kernel.estimated_seconds), { class: "time", style: `--share:${100 * total(kernel) / slowest}%` })), kernel);
  }
  const names = ["id", "fused ops", "bytes", "FLOPs", ...(built ? ["regs"] : []), "estimate"];
  byId("kernels").replaceChildren(make("table", {}, make("thead", {}, make("tr", {}, names.map((name) => make("th", {}, name)))), make("tbody")));
  arrangeKernels();
}

function arrangeKernels() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const shown = distinct.filter((k) => [k.id, k.name, ...k.ops].join(" ").toLowerCase().includes(wanted));
  if (byId("order").value === "time") shown.sort((a, b) => total(b) - total(a));
  byId("kernels").querySelector("tbody").replaceChildren(...shown.map((kernel) => kernel.row));
}

function draw() {
  const nothing = { forward: [], backward: [], saved: [], recomputed: [], rewrites: [], nodes: [], symbols: {}, saved_bytes: 0, peak_bytes: 0 };
  graph = report.graphs[Number(byId("graphs").value)] ?? nothing;
  kernels = ["forward", "backward"].flatMap((half) => graph[half].map((kernel) => Object.assign(kernel, { half })));
  distinct = distinctKernels();
  links = [];
  const totals = [
    [`${graph.forward.length} + ${graph.backward.length}`, "launches"], [size(sum(kernels, traffic)), "moved"],
    [size(graph.saved_bytes), "saved"], [size(graph.peak_bytes), "peak"],
    [duration(sum(kernels, (kernel) => kernel.estimated_seconds)), "estimated, not measured"],
    ...Object.entries(graph.symbols).map(([name, value]) => [`${name} = ${value}`, ""]),
  ];
  byId("totals").replaceChildren(...totals.map(([figure, what]) => make("span", {}, make("b", {}, figure), ` ${what}`)));
  const notices = [
    ...(report.memory_sentence ? [["Memory", report.memory_sentence]] : []),
    ...(graph.split ? [["Split backward", `${graph.backward.filter((kernel) => kernel.part === 2).length} launches, the last ones, wait for finish(), for which ${size(graph.split.kept_bytes)} is kept`]] : []),
    ...(graph.cause ? [["Recompiled", graph.cause]] : []),
    ...report.breaks.map((found) => [`Break ${where(found)}`, found.reason]),
    ...(report.replayed ? [["The Python runs on every call", report.replayed]] : []),
  ];
  byId("notices").replaceChildren(...notices.map(([what, why]) => make("div", {}, make("b", {}, what), `: ${why}`)));
  drawSource();
  drawGraph(byId("graph"), graph, link);
  drawKernels();
  drawMemory(byId("memory"), graph, kernels, linkKernel);
  drawRoofline(byId("roofline"), report.machine, distinct, linkKernel);
  pick(null);
}

byId("machine").textContent = `estimates for ${report.machine.name}; larger is slower`;
byId("graphs").hidden = report.graphs.length < 2;
byId("graphs").append(...report.graphs.map((each, n) => make("option", { value: n }, `graph ${each.number + 1}${each.times > 1 ? ` ×${each.times}` : ""} ${each.function ?? ""}`)));
byId("graphs").addEventListener("change", draw);
byId("filter").addEventListener("input", arrangeKernels);
byId("order").addEventListener("change", arrangeKernels);
addEventListener("keydown", (event) => event.key === "Escape" && pick(null));
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  const place = links.indexOf(picked);
  drawnWidth = innerWidth;
  draw();
  pick(links[place] ?? null);
});
draw();
