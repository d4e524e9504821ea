// `/` lists the learners, and `/?learner=NAME` shows one.

const main = document.querySelector("main");
const name = new URLSearchParams(location.search).get("learner");
const page = await import(name ? "./learner-page.js" : "./learner-list-page.js").catch((error) => {
  main.append("A part of this page did not load. Reload it to try again.");
  throw error;
});
page.renderPage(main, name);
