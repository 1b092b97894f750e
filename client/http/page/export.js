// Renders an exported incident from the JSON in the document.

const saved = JSON.parse(byId("data").textContent);
document.title = `${headline(saved)} · Lockstep incident ${saved.id}`;
byId("incident").append(incidentView(saved));
