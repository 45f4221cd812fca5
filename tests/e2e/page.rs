//! The HTML report works in real Chromium: it draws what happened, and a job's text stays text.

use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use serde_json::{Value, json};
use testbed::{Torch, ask_page};

use crate::harness::{Job, Machine, Need, trials};

const WIDE_PX: u32 = 1200;
const NARROW_PX: u32 = 500;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root, Need::Program("chromium")];
        a_brief_spike_is_drawn_at_its_full_height_and_can_be_zoomed,
        holders_are_drawn_to_scale_and_hostile_names_stay_text,
        a_job_with_no_gpu_has_its_process_tree_and_no_empty_parts,
    ]
}

fn page_of(machine: &Machine, options: &[&str], job: &Job, exit_code: i32) -> Result<String> {
    machine.launch(&[options, &["-o", "page.html"]].concat(), job)?.finish_with(exit_code)?;
    Ok(fs::read_to_string(machine.scratch.path().join("page.html"))?)
}

fn assert_near(measured: &Value, expected: f64) {
    let is_near = measured.as_f64().is_some_and(|measured| (measured / expected - 1.0).abs() < 0.04);
    assert!(is_near, "{measured} is not near {expected}");
}

/// Each column of pixels stands for several of the report's intervals.
fn a_brief_spike_is_drawn_at_its_full_height_and_can_be_zoomed() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script("init device 0 alloc base 1G sleep 1500 alloc spike 2G free spike sleep 1500");
    let question = r##"
        const whole = spike("gpu_allocations");
        point("pointermove", whole.x);
        const tip = all("#tip div").map((row) => row.textContent);
        point("pointerdown", whole.x - 10);
        point("pointerup", whole.x + 10);
        const zoomed = spike("gpu_allocations");
        one("#reset").click();
        const light = getComputedStyle(document.body).backgroundColor;
        one("#theme").click();
        const changedTheme = light !== getComputedStyle(document.body).backgroundColor;
        const fits = document.documentElement.scrollWidth <= innerWidth;
        return { whole, tip, zoomed, reset: spike("gpu_allocations"), changedTheme, fits };"##;
    let seen = ask_page(&page_of(&machine, &[], &job, 0)?, NARROW_PX, question)?;
    assert_near(&seen["whole"]["ratio"], 3.0);
    assert!(seen["tip"].to_string().contains("all allocation calls3.00 GiB"), "{seen}");
    assert!(seen["zoomed"]["widthPx"].as_u64() > seen["whole"]["widthPx"].as_u64(), "{seen}");
    assert_eq!(seen["reset"], seen["whole"]);
    assert_eq!([&seen["changedTheme"], &seen["fits"]], [true, true]);
    Ok(())
}

/// The script's name reaches the title, tables and flame graph, and the range's the timeline.
fn holders_are_drawn_to_scale_and_hostile_names_stay_text() -> Result<()> {
    const FILE: &str = "<img src=x onerror=alert(1)>\"&amp;.py";
    const RANGE: &str = "</script><!--<script><u>\u{1b}[2J";
    let machine = Machine::with_torch(&Torch::versions()[0])?;
    let source = format!(
        "import time, torch
def take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')
torch.cuda.nvtx.range_push({})
large = take(300)
small = take(100)
time.sleep(0.3)
torch.cuda.nvtx.range_pop()
take(1 << 20)
",
        json!(RANGE)
    );
    fs::write(machine.scratch.path().join(FILE), source)?;
    let mut job = machine.tensors("");
    job.splice(2.., [FILE.into()]);
    let question = r##"
        const tips = new Set();
        for (let x = 0; x < one("canvas").width; x += 2) {
            point("pointermove", x);
            all("#tip span").forEach((label) => tips.add(label.textContent));
        }
        const frame = (line) => all("#flame button").find((box) => box.textContent.includes(`.py:${line} `));
        const share = (line) => (frame(line)?.offsetWidth ?? 0) / one("#flame").offsetWidth;
        const [label, shares] = [frame(4).textContent, [share(4), share(5)]];
        frame(5).click();
        return {
            label, shares, zoomed: [share(4), share(5)], tips: [...tips].join("\n"), title: document.title,
            cells: all("td").map((cell) => cell.textContent), first: one("section h2").textContent,
            injected: all("img, u").length, scripts: all("script").length,
        };"##;
    let seen = ask_page(&page_of(&machine, &["--stacks", "--phases"], &job, 1)?, WIDE_PX, question)?;
    // The page's data and script, and the question.
    assert_eq!([&seen["injected"], &seen["scripts"]], [0, 3]);
    let range = RANGE.replace('\u{1b}', "\\u{1b}");
    for (place, text) in [("title", FILE), ("label", FILE), ("tips", &range), ("tips", "refused 1024.00 GiB")]
    {
        assert!(
            seen[place].as_str().is_some_and(|shown| shown.contains(text)),
            "no {text} in {place}: {seen}"
        );
    }
    assert!(seen["cells"].as_array().is_some_and(|cells| cells.contains(&json!(range))), "{seen}");
    assert_eq!(seen["first"], "Findings");
    assert_near(&seen["shares"][0], 0.75);
    assert_near(&seen["shares"][1], 0.25);
    assert_eq!(seen["zoomed"], json!([0, 1]));
    Ok(())
}

fn a_job_with_no_gpu_has_its_process_tree_and_no_empty_parts() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script("fork { fork { touch a 8M } join } join fork { touch b 8M } join");
    let question = r##"
        const tree = all("table").find((table) => table.rows[0].cells[0].textContent === "Process");
        return {
            indents: [...tree.rows].slice(1).map((row) => row.cells[0].textContent.search(/\w/)),
            plots: all("canvas").map((canvas) => canvas.className),
            gpuParts: all("#flame, .make-up, .bars").length,
        };"##;
    let page = page_of(&machine, &[], &job, 0)?;
    let expected = json!({"indents": [0, 2, 6, 2], "plots": ["host", "times"], "gpuParts": 0});
    assert_eq!(ask_page(&page, WIDE_PX, question)?, expected);

    let refusal = ask_page(&page, WIDE_PX, "new Image().src = 'beside.png'; return 0;");
    assert!(refusal.is_err_and(|error| error.to_string().contains("Content Security Policy")));
    Ok(())
}
