//! Opens a page in headless Chromium, and asks it a question.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const FLAGS: &[&str] = &[
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--dump-dom",
];

/// Runs the body of a function, which may call those in `browser.js`, after the page's own
/// scripts, and gives what it returns. A script error or a blocked request is an error.
pub fn ask_page(html: &str, width_px: u32, question: &str) -> Result<Value> {
    let scratch = tempfile::tempdir()?;
    let page = scratch.path().join("page.html");
    let tools = include_str!("browser.js");
    fs::write(
        &page,
        format!("{html}<script type=\"module\">{tools}\nanswer(() => {{ {question} }});</script>"),
    )?;
    let output = Command::new("chromium")
        .args(FLAGS)
        // It will not start as root with its sandbox.
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", scratch.path().join("profile").display()))
        .arg(format!("--window-size={width_px},1000"))
        .arg(&page)
        .output()
        .context("cannot run chromium; is it installed?")?;
    let [dom, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let complaints: Vec<_> = log.lines().filter(|line| line.contains(":CONSOLE")).collect();
    ensure!(complaints.is_empty(), "the page complained:\n{}", complaints.join("\n"));
    let answer = dom.split_once("<answer>").and_then(|(_, rest)| rest.split_once("</answer>"));
    Ok(serde_json::from_str(answer.with_context(|| format!("the page did not answer:\n{log}"))?.0)?)
}
