// Follows Plotly's own script. Its first chart takes longer than later ones, so we draw one unseen.

const unseen = document.createElement("div");
window.Plotly.newPlot(unseen, [{ y: [1, 2] }, { y: [2, 1] }], { yaxis: { type: "log" } }).then(window.Plotly.purge);

export default {};
