// Shows the note nearest to the pointer. A note is [left %, bottom %, line, ...].
for (const plot of document.querySelectorAll(".plot")) {
  const notes = JSON.parse(plot.dataset.notes);
  if (!notes.length) continue;
  const [cursor, box] = ["cursor", "note"].map((className) =>
    plot.appendChild(Object.assign(document.createElement("div"), { className, hidden: true })),
  );
  plot.addEventListener("pointermove", (event) => {
    const area = plot.getBoundingClientRect();
    const x = (100 * (event.clientX - area.left)) / area.width;
    const distance = (note) => Math.abs(note[0] - x);
    const [left, bottom, ...lines] = notes.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    Object.assign(cursor.style, { left: `${left}%`, bottom: `${bottom}%` });
    Object.assign(box.style, { left: `${left}%`, transform: `translateX(${-left}%)` });
    box.textContent = lines.join("\n");
    cursor.hidden = box.hidden = false;
  });
  plot.addEventListener("pointerleave", () => (cursor.hidden = box.hidden = true));
}
