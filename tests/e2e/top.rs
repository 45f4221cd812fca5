//! Drives `gputrace top` through tmux, and reads its screen.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::{Torch, eventually};

use crate::fleet_host::{self, FleetHost};
use crate::harness::{Job, Machine, Need, gputrace_path, trials};

/// Runs its arguments, and then says how they ended and whether the terminal's modes are as before.
const WATCH: &str = r#"modes=$(stty -g); sh -c 'echo $$ >/var/log/pid; exec "$@"' sh "$@"; status=$?
    [ "$modes" = "$(stty -g)" ] && echo "restored, status $status"; read line"#;
const CYAN: &str = "\x1b[38;5;6m";

pub fn trials() -> Vec<Trial> {
    trials![&[fleet_host::NEEDS, &[Need::Program("tmux"), Need::Program("setpriv")]].concat();
        shows_sorts_filters_and_opens_workloads,
        works_without_root_or_colour_and_in_any_window,
        long_lists_scroll,
    ]
}

/// A window of 80×24 on a tmux server that lives and dies with the host.
struct Window<'a>(&'a FleetHost);

impl<'a> Window<'a> {
    fn open(host: &'a FleetHost, wrapper: &[&str], options: &[&str]) -> Result<Self> {
        let program = host.machine.copy_in(&gputrace_path()?, "gputrace")?;
        let session = ["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", WATCH, "sh"];
        let top = [program.to_str().context("an odd path")?, "top", "--interval", "100ms"];
        let window = Self(host);
        window.tmux(&[&session, wrapper, &top, options].concat())?;
        window.await_screen(&["Capacity"])?;
        Ok(window)
    }

    fn run(&self, words: &[&str]) -> Result<String> {
        let job: Job = words.iter().map(Into::into).collect();
        Ok(self.0.start(&job)?.finish(0)?.stdout.join("\n"))
    }

    fn tmux(&self, words: &[&str]) -> Result<String> {
        self.run(
            &[&["env", "LC_ALL=C.UTF-8", "tmux", "-f", "/dev/null", "-S", "tmux.socket"], words].concat(),
        )
    }

    /// Waits until the screen has these texts in this order. Runs of spaces count as one.
    fn await_screen(&self, texts: &[&str]) -> Result<String> {
        let mut screen = String::new();
        let found = eventually(&format!("the screen has {texts:?}"), || {
            screen = self.tmux(&["capture-pane", "-p"])?;
            let words = screen.split_whitespace().collect::<Vec<_>>().join(" ");
            let rest = texts.iter().try_fold(&words[..], |rest, text| Some(rest.split_once(text)?.1));
            Ok(rest.map(|_| words.clone()))
        });
        found.with_context(|| screen)
    }

    fn press(&self, keys: &[&str], texts: &[&str]) -> Result<String> {
        self.tmux(&[&["send-keys"], keys].concat())?;
        self.await_screen(texts)
    }

    fn resize(&self, columns: &str, lines: &str, texts: &[&str]) -> Result<String> {
        self.tmux(&["resize-window", "-x", columns, "-y", lines])?;
        self.await_screen(texts)
    }

    fn with_styles(&self) -> Result<String> {
        self.tmux(&["capture-pane", "-p", "-e"])
    }

    fn await_restored(&self) -> Result<()> {
        self.await_screen(&["restored, status 0"])?;
        let state =
            self.tmux(&["display-message", "-p", "alternate #{alternate_on}, cursor #{cursor_flag}"])?;
        ensure!(state == "alternate 0, cursor 1", "the terminal was left with {state}");
        Ok(())
    }
}

fn shows_sorts_filters_and_opens_workloads() -> Result<()> {
    let host = FleetHost::new(Machine::with_torch(&Torch::versions()[0])?.with("GPUSIM_CONTEXT_MIB", "512"))?;
    let window = Window::open(&host, &["env", "-u", "NO_COLOR"], &[])?;
    window.await_screen(&["No process is using a GPU."])?;
    let (mut torch, torch_pid) = host.start_ready(
        &host.machine.tensors("alloc a 4G alloc b 2G free b wait ready overflow 20G wait full"),
    )?;
    // Obeyed, this name would set the window's title.
    let hostile = host.machine.copy_in(&host.machine.workloads.scripted, "\x1b]2;x\x07")?;
    let script = "device 1 alloc a 1G wait ready alloc b 8G free b wait spiked";
    let (mut spiky, _) = host.start_ready(&vec![hostile.into(), script.into()])?;
    let (torch_row, spiky_row) = (format!("tensors.py {torch_pid} root 0 ███▒▒"), r"\u{1b}]2;x\u{7}");
    window.await_screen(&["Now▾", &torch_row, " 6.50 GiB 6.50 GiB", spiky_row, "root 1 ░", " 1.50 GiB"])?;
    ensure!(window.tmux(&["display-message", "-p", "#{pane_title}"])? != "x", "a name was obeyed");
    ensure!(window.with_styles()?.contains(CYAN), "the bars have no colour");

    spiky.advance_to("spiked")?;
    window.press(&["s"], &["Peak/GPU▾", spiky_row, "|", " 1.50 GiB 9.50 GiB", &torch_row])?;
    let screen = window.press(&["/", "TENS", "Enter"], &[&torch_row, "/ \"TENS\""])?;
    ensure!(!screen.contains(spiky_row), "the filter let both through: {screen}");
    let process = format!("{torch_pid} tensors.py 4.00 GiB 2.00 GiB 512.0 MiB 6.50 GiB");
    window.press(&["Enter"], &["Tensors Cache Rest Peak", &process])?;
    torch.advance_to("full")?;
    window.await_screen(&["1 out of memory"])?;
    torch.finish(0)?;
    window.press(&["Enter"], &["OOM done tensors.py"])?;
    window.press(&["Escape"], &[spiky_row])?;
    window.press(&["q"], &[])?;
    window.await_restored()
}

fn works_without_root_or_colour_and_in_any_window() -> Result<()> {
    let host = FleetHost::new(Machine::new()?.with("GPUSIM_CONTEXT_MIB", "512"))?;
    let (_job, pid) = host.start_ready(&host.machine.script("device 0 alloc a 10G wait ready"))?;
    let nobody = ["env", "NO_COLOR=1", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    let window = Window::open(&host, &nobody, &["--unit", "B"])?;
    let (name, size) = (format!("workload {pid}"), format!(" {} B", 10752 * testbed::MIB));
    let peak = format!("≥{}", size.trim());
    window.await_screen(&[&name, "root 0 ░", &size, &peak, "Sampled only"])?;
    let styled = window.with_styles()?;
    ensure!(!styled.contains("\x1b[38;"), "there is colour in {styled:?}");

    window.resize("200", "50", &["Host", &name, &size, &peak])?;
    window.resize("20", "3", &["Too small"])?;
    let screen = window.resize("34", "9", &[&name, &size])?;
    ensure!(!screen.contains("Peak"), "a column has been squeezed in: {screen}");
    window.run(&["sh", "-c", "kill -s TERM $(cat /var/log/pid)"])?;
    window.await_restored()
}

fn long_lists_scroll() -> Result<()> {
    let host = FleetHost::new(Machine::new()?.with("GPUSIM_DEVICES", "12").with("GPUSIM_CONTEXT_MIB", "0"))?;
    let window = Window::open(&host, &[], &[])?;
    // Processes of 2 to 24 MiB under one launcher, which holds nothing.
    let children =
        (1..=12).map(|rank| format!("fork {{ device 0 alloc a {}M meet sleep 600000 }} meet ", 2 * rank));
    let launcher = host.machine.copy_in(&host.machine.workloads.scripted, "torchrun")?;
    let _job =
        host.start_ready(&vec![launcher.into(), (String::from_iter(children) + "wait ready").into()])?;
    let screen = window.await_screen(&["8 Simulated", "GPUs 1-9 of 12", "torchrun", "156.0 MiB"])?;
    ensure!(!screen.contains("11 Simulated"), "all GPUs fit, so none is turned to: {screen}");
    window.press(&["Tab"], &["11 Simulated", "GPUs 10-12 of 12"])?;
    window.press(&["Tab"], &["GPUs 1-9 of 12"])?;

    let screen = window.press(&["Enter"], &["Process 1/12", ">", " 24.0 MiB"])?;
    ensure!(!screen.contains(" 2.0 MiB"), "all processes fit, so none is scrolled to: {screen}");
    window.press(&["PageDown", "Down", "Down"], &["Process 12/12", " 4.0 MiB", ">", " 2.0 MiB"])?;
    window.press(&["Up"], &["Process 11/12"]).map(drop)
}
