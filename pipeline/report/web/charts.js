// Draws the charts that pipeline/report/chart.py describes.

async function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const ready = Promise.all([unpacked("chart-data"), unpacked("plotly")]).then(([data, library]) => {
  document.head.append(element("script", library));
  return JSON.parse(data);
});

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

// Plotly reads tags, and %{...} in what it shows on pointing. A user's name has to stay text.
const verbatim = (text) => text.replace(/[&<>%$]/g, (c) => `&#${c.charCodeAt(0)};`);

function trace({ kind, label, colour, x, y, notes }, chart) {
  const shared = { x, y, name: verbatim(label), hovertext: notes.map(verbatim), hoverinfo: chart.x.keys.length ? "y+text" : "x+y+text" };
  const line = { color: colour, width: 2 };
  const marker = { color: colour, size: x.length > 200 ? 4 : 7 };
  return {
    line: { ...shared, mode: x.length < 60 ? "lines+markers" : "lines", line, marker: { size: 5 } },
    rule: { ...shared, mode: "lines", line: { ...line, width: 1.5, dash: "dash" }, hoverinfo: "y+name" },
    dots: { ...shared, mode: "markers", marker },
    area: { ...shared, type: "bar", marker: { color: colour, line: { width: 0 } }, opacity: 0.7 },
    bars: { ...shared, type: "bar", orientation: "h", marker: { color: colour }, hoverinfo: "x+text" },
    bracket: { ...shared, mode: "lines", line, yaxis: "y2", hoverinfo: "x+name" },
  }[kind];
}

function axis({ label, scale, names, keys, least_end }, values, style, narrow) {
  const [low, high] = values.reduce(
    ([a, b], v) => (v === null || (scale === "log" && v <= 0) ? [a, b] : [Math.min(a, v), Math.max(b, v)]),
    [Infinity, -Infinity],
  );
  const gridcolor = style.getPropertyValue("--rule");
  const made = { title: { text: label, standoff: 6 }, automargin: true, gridcolor, zerolinecolor: gridcolor };
  Object.assign(made, { exponentformat: "e", tickangle: 0, fixedrange: narrow }); // A finger has to scroll the page.
  if (names.length) {
    const cut = (name) => (narrow && name.length > 18 ? `${name.slice(0, 7)}…${name.slice(-10)}` : name);
    const ticktext = names.map((name) => `${verbatim(cut(name))} `);
    return { ...made, ticktext, tickvals: [...names.keys()], range: [names.length - 0.5, -0.5], showgrid: false, zeroline: false };
  }
  if (keys.length) {
    const step = Math.ceil(keys.length / (narrow || keys.some((key) => key.length > 9) ? 3 : 5));
    const tickvals = [...keys.keys()].filter((place) => place % step === 0);
    return { ...made, tickvals, ticktext: tickvals.map((place) => keys[place]), zeroline: false };
  }
  if (scale === "log") {
    Object.assign(made, { type: "log", minorloglabels: "complete" });
    if (low > high) made.range = [0, 1];
    else if (high < 4 * low) made.range = [Math.log10(low / 1.2), Math.log10(Math.max(high, 2 * low) * 1.2)];
    else made.dtick = high < 30 * low ? "D2" : Math.ceil(Math.log10(high / low) / 6);
  }
  if (scale === "percent") made.tickformat = ".0%";
  if (scale === "count") Object.assign(made, { tickformat: ",d" }, high - low < 8 && { dtick: 1 });
  if (least_end !== null) made.range = [Math.min(0, low * 1.05), Math.max(least_end, high) * 1.05];
  return made;
}

const PAPER_WIDTH = 680;
let printing = false;

function draw(plot) {
  const { chart } = plot;
  const width = printing ? PAPER_WIDTH : plot.clientWidth;
  const style = getComputedStyle(document.documentElement);
  const narrow = document.documentElement.clientWidth < 600 && !printing;
  const along = (name) => chart.series.filter((s) => s.kind !== "bracket").flatMap((s) => s[name]);
  const layout = {
    width,
    height: chart.height - 30,
    font: { family: "system-ui, sans-serif", size: 13, color: style.getPropertyValue("--ink") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 14, t: 10, b: 10 },
    showlegend: false,
    barmode: chart.y.names.length ? "group" : "overlay",
    bargap: chart.y.names.length ? 0.25 : 0,
    xaxis: axis(chart.x, along("x"), style, narrow),
    yaxis: axis(chart.y, along("y"), style, narrow),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  if (narrow) layout.dragmode = false;
  return Plotly.react(plot, chart.series.map((each) => trace(each, chart)), layout, { displayModeBar: false, showTips: false });
}

// Plotly's own legend takes its room from the plot, and on a phone leaves none.
function legend({ series }) {
  const list = Object.assign(element("ul"), { className: "legend" });
  for (const { kind, label, colour } of series.length > 1 ? series : []) {
    list.appendChild(Object.assign(element("li", label), { className: kind })).style.setProperty("--mark", colour);
  }
  return list;
}

async function show(place) {
  const charts = (await ready)[place.dataset.charts];
  for (const old of place.querySelectorAll(".plot")) Plotly.purge(old);
  const figures = charts.map((chart) => {
    const [figure, caption] = [element("figure"), element("figcaption")];
    const plot = Object.assign(element("div"), { chart, className: "plot", role: "img", ariaLabel: chart.title });
    caption.append(element("h3", chart.title), element("p", chart.caption), legend(chart));
    figure.append(caption, chart.series.length ? plot : element("p", "There is nothing to draw."));
    return figure;
  });
  place.replaceChildren(...figures);
  await Promise.all([...place.querySelectorAll(".plot")].map(draw));
}

const redraw = () => document.querySelectorAll(".plot").forEach(draw);

function setPrinting(on) {
  printing = on;
  document.documentElement.classList.toggle("paper", on);
  redraw();
}

let drawnWidth = innerWidth; // A phone's height changes as it scrolls, which needs no drawing.
addEventListener("resize", () => drawnWidth !== (drawnWidth = innerWidth) && redraw());
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
Promise.all([...document.querySelectorAll("[data-charts]")].map(show)).then(() => {
  document.body.dataset.drawn = "";
});
