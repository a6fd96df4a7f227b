// The object graph, left to right. Each object hangs from the first path to it, and any other edge
// to a tied variable is dashed. Keras's many lists of what is already elsewhere are left out.

const PAGE = 100;
let objects = null;

const holds = (outer, object) => Boolean(object) && (object === outer || holds(outer, object.parent));

function buildObjects() {
  const made = new Map([[0, { name: "root", number: 0, depth: 0 }]]);
  for (const object of made.values()) {
    const [edges, tensors] = data.graph[object.number];
    Object.assign(object, { tensor: data.tensors[tensors[0]], children: [], others: [] });
    for (const [name, number] of edges) {
      if (made.has(number)) object.others.push([name, made.get(number)]);
      else {
        made.set(number, { name, number, depth: object.depth + 1, parent: object });
        object.children.push(made.get(number));
      }
    }
  }
  const deepestFirst = [...made.values()].reverse();
  for (const object of deepestFirst) {
    object.tied = object.tensor?.tiedTo || object.children.some((child) => child.tied);
  }
  for (const object of deepestFirst) {
    object.ties = object.others.filter(([, other]) => other.tied && other.parent !== object && !holds(other, object));
    object.children = object.children.filter((c) => c.tensor || c.children.length || c.ties.length);
  }
  let inView = 0;
  for (const object of made.values()) {
    const room = !object.parent || (object.parent.shown && inView + object.children.length <= 24);
    object.shown = room ? PAGE : 0;
    if (room) inView += object.children.length;
  }
  return made.get(0);
}

function drawGraph() {
  if (!data.graph?.length) {
    byId("graph").replaceChildren(element("p", "faint", "This checkpoint has no object graph."));
    return;
  }
  objects ??= buildObjects();
  const placed = new Set();
  const widths = [];
  let line = 0;
  (function place(object) {
    placed.add(object);
    object.inView = object.children.slice(0, object.shown);
    const hidden = object.children.length - object.inView.length;
    object.label = object.name.slice(0, 48) + (hidden ? ` +${grouped(hidden)}` : "");
    widths[object.depth] = Math.max(widths[object.depth] ?? 0, 7 * object.label.length + 44);
    object.inView.forEach(place);
    object.y = object.inView.length ? object.inView[0].y : 18 + 20 * line++;
  })(objects);
  const lefts = [16];
  for (const width of widths) lefts.push(lefts.at(-1) + width);

  const picture = drawn("svg", { width: lefts.at(-1), height: 20 * line + 18 });
  const link = (from, to, className, ...title) => {
    const [start, end] = [lefts[from.depth + 1] - 34, lefts[to.depth]];
    const afterLabel = Math.min(start, lefts[from.depth] + 12 + 6.6 * from.label.length);
    const bend = (x, reach) => `C${x + reach} ${from.y} ${end - Math.abs(reach)} ${to.y} ${end} ${to.y}`;
    const d = to.depth > from.depth
      ? `M${afterLabel} ${from.y}H${start}${bend(start, 22)}`
      : `M${lefts[from.depth]} ${from.y}${bend(lefts[from.depth], -30)}`;
    picture.append(drawn("path", { d, class: className }, ...title));
  };
  for (const object of placed) {
    for (const child of object.inView) link(object, child, "");
    for (const [name, other] of object.ties) {
      if (placed.has(other)) link(object, other, "again", drawn("title", {}, name));
    }
  }
  for (const object of placed) picture.append(graphNode(object, lefts[object.depth]));
  byId("graph").replaceChildren(picture);
}

function graphNode(object, x) {
  const { tensor, y } = object;
  const fill = `var(--${tensor ? (tensor.flag ? "bad" : tensor.role) : "card"})`;
  const edges = object.others.slice(0, 20).map(([name, other]) => `${name} → ${other.name}`);
  const node = drawn("g", {},
    drawn("title", {}, [tensor?.name ?? object.name, ...edges].join("\n")),
    drawn("circle", { cx: x, cy: y, r: 5, fill }),
    drawn("text", { x: x + 9, y: y + 4 }, object.label));
  node.onclick = () => {
    object.shown = object.shown < object.children.length ? object.shown + PAGE : 0;
    if (tensor) select(tensor.scope);
    drawGraph();
  };
  return node;
}
