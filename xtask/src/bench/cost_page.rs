//! Writes docs/cost.md, and reads it back, so that a run replaces only its own benchmarks' parts.

use std::{collections::BTreeMap, fmt};

use super::{Outcome, Row};

const INTRODUCTION: &str = "# Cost

`cargo xtask bench` measures each figure beside its baseline in one run, and writes this page. `cargo xtask bench NAME`
runs one benchmark and rewrites only its parts. No figure is from a real GPU, whose kernels would make each step longer
and the shares smaller. [The floors](floors.md) has a profile for each target that is missed.
";
const HEADER: &str = "| Name | Work | Target | Measured | Result |\n|---|---|---|---|---|\n";
const METHOD: &str = "Method";
const MACHINE: &str = "Machine";

/// A section of its own for a benchmark's detail, to be appended to its method. The first row is the header.
pub fn table(title: &str, rows: &[Vec<String>]) -> String {
    let mut lines: Vec<_> = rows.iter().map(|cells| format!("| {} |", cells.join(" | "))).collect();
    lines.insert(1, "|---".repeat(rows[0].len()) + "|");
    format!("\n## {title}\n\n{}\n", lines.join("\n"))
}

/// What one benchmark has on the page, as Markdown.
#[derive(Default)]
pub struct Part {
    rows: String,
    tables: String,
    method: String,
    machine: String,
}

impl Part {
    pub fn new(name: &str, outcome: &Outcome, machine: &str) -> Self {
        let line = |Row { work, target, measured, verdict }: &Row| {
            format!("| `{name}` | {work} | {target} | {measured} | {} |\n", verdict.word())
        };
        let (method, tables) =
            outcome.method.split_at(outcome.method.find('\n').unwrap_or(outcome.method.len()));
        Self {
            rows: outcome.rows.iter().map(line).collect(),
            tables: tables.replace("\n## ", &format!("\n## `{name}`: ")),
            method: format!("- `{name}`: {method}\n"),
            machine: machine.to_owned(),
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{HEADER}{}{}\n{}", self.rows, self.tables, self.method)
    }
}

#[derive(Default)]
pub struct CostPage(BTreeMap<String, Part>);

impl CostPage {
    /// Each row, table and method names its benchmark first, and each machine ends with a list of its own.
    pub fn parse(text: &str) -> Self {
        let mut page = Self::default();
        for section in text.split("\n## ") {
            let title = section.lines().next().unwrap_or_default();
            if let Some(name) = named(title, "") {
                page.part(name).tables += &format!("\n## {section}");
                continue;
            }
            for line in section.lines() {
                if let Some(name) = named(line, "| ") {
                    page.part(name).rows += &format!("{line}\n");
                } else if let Some(name) = named(line, "- ").filter(|_| title == METHOD) {
                    page.part(name).method = format!("{line}\n");
                } else if let Some((machine, names)) = line.rsplit_once(": ").filter(|_| title == MACHINE) {
                    for name in names.split(", ").filter_map(|name| named(name, "")) {
                        page.part(name).machine = machine.trim_start_matches("- ").to_owned();
                    }
                }
            }
        }
        page
    }

    pub fn replace(&mut self, name: &str, part: Part) {
        *self.part(name) = part;
    }

    /// In the order of `names`, and without any benchmark that is not among them.
    pub fn render(&self, names: &[&str]) -> String {
        let mut all = Part::default();
        let (mut machines, mut missing) = (BTreeMap::<&str, Vec<String>>::new(), Vec::new());
        for &name in names {
            let Some(part) = self.0.get(name) else {
                missing.push(format!("`{name}`"));
                continue;
            };
            all.rows += &part.rows;
            all.tables += &part.tables;
            all.method += &part.method;
            machines.entry(&part.machine).or_default().push(format!("`{name}`"));
        }
        if !missing.is_empty() {
            all.rows += &format!("\nNot measured yet: {}.\n", missing.join(", "));
        }
        for (machine, names) in machines {
            all.machine += &format!("- {machine}: {}\n", names.join(", "));
        }
        let Part { rows, tables, method, machine } = all;
        format!("{INTRODUCTION}\n{HEADER}{rows}{tables}\n## {METHOD}\n\n{method}\n## {MACHINE}\n\n{machine}")
    }

    fn part(&mut self, name: &str) -> &mut Part {
        self.0.entry(name.to_owned()).or_default()
    }
}

/// The name in backquotes that follows `prefix` at the start of a line.
fn named<'a>(line: &'a str, prefix: &str) -> Option<&'a str> {
    Some(line.strip_prefix(prefix)?.strip_prefix('`')?.split_once('`')?.0)
}

#[cfg(test)]
mod tests {
    use super::{super::Verdict, *};

    const NAMES: [&str; 4] = ["a", "b", "c", "d"];

    fn part(name: &str, figure: &str, machine: &str) -> Part {
        let row = |work| Row { work, target: "1".into(), measured: figure.into(), verdict: Verdict::Met };
        // A cell that looks like a row of the main table must stay where it is.
        let cells = [vec!["Command".to_owned()], vec![format!("`b` {figure}")]];
        let method = format!("how: `c`, {figure}.{}{}", table("one", &cells), table("two", &cells));
        Part::new(name, &Outcome { rows: vec![row("first"), row("second")], method }, machine)
    }

    #[test]
    fn runs_one_by_one_give_the_page_of_their_last_results() {
        let runs =
            [("c", "7", "old"), ("b", "8", "older"), ("a", "9", "new: 2 CPUs"), ("b", "5", "new: 2 CPUs")];
        let (mut text, mut direct) = (String::new(), CostPage::default());
        for (name, figure, machine) in runs {
            let mut page = CostPage::parse(&text);
            page.replace(name, part(name, figure, machine));
            text = page.render(&NAMES);
            direct.replace(name, part(name, figure, machine));
        }
        assert_eq!(text, direct.render(&NAMES));
        assert!(text.ends_with("- new: 2 CPUs: `a`, `b`\n- old: `c`\n") && !text.contains('8'), "{text}");
        assert!(text.contains("| `c` | second | 1 | 7 | met |\n\nNot measured yet: `d`.\n"), "{text}");
    }
}
