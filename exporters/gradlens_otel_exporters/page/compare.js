// Where this run and another first part, and what was set differently.
const shownAs = (name) => listed.find((one) => one.name === name)?.shown_as;
const ownName = () => shownAs(view.run) ?? held?.label ?? view.summary.run;
const otherName = () => shownAs(view.other) ?? view.other;

const showParting = latestOnly(async () => {
  const pair = `${view.run} ${view.attempt} ${view.other}`;
  if ($("parting-section").shown !== pair) $("parting-section").hidden = true;
  $("parting-section").shown = pair;
  if (!view.other) return;
  const { shared_steps, parting, layer, settings, verdict, incidents } = await source().parting();
  return () => {
    $("parting-section").hidden = false;
    const told = incidents.slice(0, 5).map((incident) => incidentOf({ incident })).join("; ");
    const sentences = [!shared_steps ? "They have no step in common."
      : !parting ? `They do not part in the ${counted(shared_steps, "step")} that both have made.`
        : parting.exact ? `They are the same up to step ${whole(parting.step)}, where the ${titled(parting.figure).toLowerCase()} first differs. `
          : `They differ from the start. The ${titled(parting.figure).toLowerCase()} parts beyond its noise at step ${whole(parting.step)}. `];
    if (layer) {
      const [name, step, ratio] = layer;
      sentences.push("The gradient differs most in ", element("button", { style: "color:var(--line)", onclick: () => goToLayer(name) }, named(name)),
        `${ratio ? `, which is ${figure(ratio)} times the other's` : ""} at step ${whole(step)}.`);
    } else if (parting) sentences.push("No layer stands out there.");
    $("parting-section").replaceChildren(
      element("h2", {}, `Against ${otherName()}`),
      element("p", {}, badge(verdict.level), " ", element("b", {}, `${otherName()}: ${verdict.headline}.`),
        told && ` Its incidents: ${told}${incidents.length > 5 ? `; and ${whole(incidents.length - 5)} more` : ""}.`),
      element("p", {}, ...sentences),
      settings.length ? element("div", { className: "wide" }, table(["Differs in", ownName(), otherName()], settings.map((row) => row.map((cell) => cell ?? "–"))))
        : element("p", { className: "note" }, "No setting that is stored differs."),
    );
  };
});
