// The object graph, left to right. Each object hangs from its best path, and a dashed edge leads
// to it from every other place that shares it.

const PAGE = 100;
const graph = { top: null, rows: [], current: null };

function buildObjects() {
  const objects = data.objects.map(([name, , index]) => ({ name, tensor: data.tensors[index], children: [], depth: 0, shown: 0 }));
  data.objects.forEach(([, parent, , same], at) => {
    const object = Object.assign(objects[at], { parent: objects[parent], same: objects[same] });
    object.parent?.children.push(object);
    if (object.parent) object.depth = object.parent.depth + 1;
  });
  for (const object of [...objects].reverse()) {
    object.hasWeights ||= object.same || object.tensor?.role === "weights";
    if (object.parent) object.parent.hasWeights ||= object.hasWeights;
  }
  // Open the model, and then the rest, as far as a screen or two will hold.
  let lineCount = 1;
  for (const [limit, isWanted] of [[48, (each) => each.hasWeights], [24, () => true]]) {
    for (const object of objects.filter((each) => !each.tensor && isWanted(each))) {
      if (object.shown || (object.parent && (!object.parent.shown || lineCount + object.children.length > limit))) continue;
      object.shown = PAGE;
      lineCount += Math.max(0, object.children.length - 1);
    }
  }
  return objects[0];
}

function objectPath(object) {
  const names = [];
  for (let at = object; at.parent; at = at.parent) names.push(at.name);
  return names.reverse().join("/") || "root";
}

function hintFor({ name, same, tensor, children }) {
  if (same) return `= ${objectPath(same)}`;
  if (tensor) return tensor.slotOf && !name.includes(" of ") ? `${tensor.slot} of ${pathsByKey.get(tensor.slotOf) ?? tensor.slotOf}` : "";
  // A layer that its parent only numbers has a name in those of its variables.
  const layer = children.find((child) => child.tensor?.role === "weights")?.tensor.name?.split("/").at(-2);
  return layer && /\d$/.test(name) && layer !== name ? layer : "";
}

function drawGraph() {
  if (!data.objects) {
    const damaged = element("p", "alarm", `The object graph is damaged, and cannot be shown: ${data.graphDamage}.`);
    byId("graph").replaceChildren(data.graphDamage ? damaged : element("p", "faint", "This checkpoint has no object graph."));
    return;
  }
  graph.top ??= buildObjects();
  graph.rows = [];
  const widths = [];
  let line = 0;
  (function place(object) {
    graph.rows.push(object);
    object.inView = object.children.slice(0, object.shown);
    const hidden = object.children.length - object.inView.length;
    object.label = object.name.slice(0, 48) + (hidden ? ` +${grouped(hidden)}` : "");
    object.hint = hintFor(object).slice(0, 80);
    object.width = 7 * (object.label.length + object.hint.length) + 20;
    // Nothing else is on the line of an object with no children in view, so it may be as long as it likes.
    widths[object.depth] = Math.max(widths[object.depth] ?? 0, object.inView.length ? object.width + 20 : 0);
    object.inView.forEach(place);
    object.y = object.inView.length ? object.inView[0].y : 18 + 20 * line++;
  })(graph.top);
  const lefts = [16];
  for (const width of widths) lefts.push(lefts.at(-1) + width);

  const right = graph.rows.reduce((most, object) => Math.max(most, lefts[object.depth] + object.width), 0);
  const picture = drawn("svg", { width: right, height: 20 * line + 18 });
  for (const object of graph.rows.slice(1)) {
    const { parent, y } = object;
    const [start, end] = [lefts[parent.depth] + parent.width - 6, lefts[object.depth]];
    const d = `M${start} ${parent.y}H${end - 26}C${end - 8} ${parent.y} ${end - 18} ${y} ${end} ${y}`;
    picture.append(drawn("path", { d, class: object.same ? "again" : "" }));
  }
  for (const object of graph.rows) picture.append(graphNode(object, lefts[object.depth]));
  byId("graph").replaceChildren(picture);
}

function graphNode(object, x) {
  const { tensor, y } = object;
  const fill = `var(--${object.same ? "tied" : tensor ? (tensor.flags.length ? "bad" : tensor.role) : "card"})`;
  const facts = { role: "treeitem", "aria-level": object.depth + 1, "aria-selected": object === graph.current };
  const node = drawn("g", facts,
    drawn("title", {}, objectPath(object)),
    drawn("circle", { cx: x, cy: y, r: 5, fill }),
    drawn("text", { x: x + 9, y: y + 4 }, object.label, drawn("tspan", { class: "hint", dx: 6 }, object.hint)));
  if (object.children.length) node.setAttribute("aria-expanded", object.shown > 0);
  if (object === graph.current) byId("graph").setAttribute("aria-activedescendant", (node.id = "graph-current"));
  node.onclick = () => {
    setObjectOpen(object, object.shown < object.children.length);
    chooseObject(object);
  };
  return node;
}

function setObjectOpen(object, open) {
  object.shown = open ? object.shown + PAGE : 0;
}

function chooseObject(object) {
  graph.current = object;
  const target = object.same ?? object;
  if (target.tensor) select(target.tensor.scope);
  else {
    const facts = [["tied to", object.same && objectPath(target)], ["holds", lines(target.children.slice(0, PAGE).map((child) => child.name))]];
    byId("detail").replaceChildren(panel(objectPath(object), facts));
  }
  drawGraph();
  byId("graph-current").scrollIntoView({ block: "nearest", inline: "nearest" });
}

byId("graph").onkeydown = (event) => {
  const { rows, current } = graph;
  // Going down from the last child in view shows the next page of them.
  if (event.key === "ArrowDown" && current?.parent?.inView.at(-1) === current && current) {
    setObjectOpen(current.parent, true);
    drawGraph();
  }
  const next = rows.length && steer(event, { ...graph, isOpen: (object) => object.shown > 0, setOpen: setObjectOpen });
  if (next) chooseObject(next);
};
