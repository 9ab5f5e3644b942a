// Runs Plotly's script. Its first chart takes longer than later ones, so we draw one unseen.

async function load(script) {
  await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  const unseen = document.createElement("div");
  await window.Plotly.newPlot(unseen, [{ y: [1, 2] }, { y: [2, 1] }], { yaxis: { type: "log" } });
  window.Plotly.purge(unseen);
}

export default {
  initialize({ model }) {
    // Not awaited: anywidget fails a widget that takes over two seconds to start, as this can on a busy machine.
    load(model.get("script"));
  },
};
