// Shows a Plotly figure in the colours of JupyterLab's theme, and makes a PNG of it when the kernel asks.

const CONFIG = {
  displaylogo: false,
  typesetMath: false, // a $ in a name is a $
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]],
};

async function plotly() {
  while (!window.Plotly) await new Promise((resume) => setTimeout(resume, 20));
  return window.Plotly;
}

function coloured(model, text, paper) {
  const { data, layout } = JSON.parse(model.get("figure"));
  const axis = { gridcolor: "rgba(128,128,128,0.25)", zeroline: false, automargin: true };
  layout.template = {
    layout: { font: { color: text, size: 12 }, paper_bgcolor: paper, plot_bgcolor: paper, xaxis: axis, yaxis: axis },
  };
  return { data, layout };
}

export default {
  initialize({ model }) {
    model.on("msg:custom", async () => {
      const figure = coloured(model, "#222", "white");
      const size = { width: 1000, height: figure.layout.height, scale: 2 };
      const url = await (await plotly()).toImage({ ...figure, config: CONFIG }, { format: "png", ...size });
      model.send(url.split(",")[1]);
    });
  },

  render({ model, el }) {
    const plot = el.appendChild(document.createElement("div"));
    async function draw() {
      const Plotly = await plotly();
      if (!el.clientWidth || !model.get("figure")) return; // it is drawn when it comes into view
      const { data, layout } = coloured(model, getComputedStyle(el).color, "rgba(0,0,0,0)");
      await Plotly.react(plot, data, { ...layout, width: el.clientWidth }, CONFIG);
    }
    let width = 0;
    const size = new ResizeObserver(() => width !== el.clientWidth && (width = el.clientWidth) && draw());
    const theme = new MutationObserver(draw);
    el.classList.add("lab-chart");
    size.observe(el);
    theme.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    model.on("change:figure", draw);
    return () => {
      size.disconnect();
      theme.disconnect();
      window.Plotly?.purge(plot);
    };
  },
};
