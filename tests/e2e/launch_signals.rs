//! Signals reach a launched command once, as they would without gputrace.

use std::fs;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use rustix::process::{Signal, kill_process, kill_process_group};
use testbed::eventually;

use crate::dialogue::{Dialogue, Streams};
use crate::harness::{Need, trials};
use crate::report::assert_mentions;
use crate::scratch::{PYTHON, Scratch};

const RELAYED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
const EACH_ONCE: &str = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2";

/// A job that says who it is, and then waits to be killed.
const SLEEPER: &str = r#"sh -c 'echo "ready $$ $PPID;"; exec sleep 60'"#;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[];
        a_signal_from_the_job_is_not_sent_back,
        a_hang_up_ends_the_job_and_writes_the_report,
        sigterm_and_sighup_still_write_the_report,
        the_job_outlives_a_killed_gputrace,
        a_signal_during_set_up_prevents_the_job,
    ];
    trials.extend(trials![&[PYTHON];
        a_signal_to_gputrace_reaches_the_job_once,
        a_signal_to_the_group_reaches_the_job_once,
        a_signal_through_timeout_reaches_the_job_once,
        terminal_keys_reach_the_job_once,
    ]);
    trials.extend(trials![&[PYTHON, Need::Program("pkill")]; a_signal_by_name_reaches_the_job_once]);
    trials.extend(trials![&[Need::Program("bash")]; ctrl_z_and_fg_stop_and_resume_the_job]);
    trials
}

fn a_signal_from_the_job_is_not_sent_back() -> Result<()> {
    let script = "exec gputrace -- sh -c 'kill -USR1 $PPID; sleep 1'";
    Scratch::new()?.run(script, 0).map(drop)
}

fn a_hang_up_ends_the_job_and_writes_the_report() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = format!("exec gputrace -o r.json -- {SLEEPER}");
    let mut run = scratch.start(Streams::Terminal, &script)?;
    run.ready()?;
    run.hang_up();
    run.finish(129)?;
    assert_eq!(scratch.report()?["exit_code"], 129);
    Ok(())
}

fn sigterm_and_sighup_still_write_the_report() -> Result<()> {
    let scratch = Scratch::new()?;
    for (signal, status) in [(Signal::TERM, 143), (Signal::HUP, 129)] {
        let script = format!("exec gputrace -o r.json -- {SLEEPER}");
        let mut run = scratch.start(Streams::Pipes, &script)?;
        kill_process(run.ready()?.1, signal)?;
        assert_mentions(&run.finish(status)?, &["Peak"]);
        assert_eq!(scratch.report()?["exit_code"], status);
    }
    Ok(())
}

fn the_job_outlives_a_killed_gputrace() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = r#"exec gputrace -- sh -c 'echo "ready $$ $PPID;"; read line; echo "read $line;"'"#;
    let mut run = scratch.start(Streams::Pipes, script)?;
    kill_process(run.ready()?.1, Signal::KILL)?;
    run.finish(-9)?;
    run.send("hello\n")?;
    assert_eq!(run.value("read ")?, "hello");
    Ok(())
}

fn a_signal_during_set_up_prevents_the_job() -> Result<()> {
    for signal in [Signal::TERM, Signal::KILL] {
        let (scratch, mut run, children) = (0..20)
            .find_map(|_| stop_during_set_up().transpose())
            .context("gputrace was never caught between fork and release")??;
        kill_process(run.pid(), signal)?;
        kill_process(run.pid(), Signal::CONT)?;
        run.finish(-signal.as_raw())?;
        for child in children.split_whitespace() {
            // A zombie has no command line.
            let alive = || fs::read(format!("/proc/{child}/cmdline")).is_ok_and(|c| !c.is_empty());
            eventually("gputrace's children end", || Ok((!alive()).then_some(())))?;
        }
        assert!(!scratch.has("ran"));
    }
    Ok(())
}

fn a_signal_to_gputrace_reaches_the_job_once() -> Result<()> {
    let scratch = Scratch::new()?;
    let mut run = scratch.start(Streams::Pipes, "exec gputrace -- python3 signals.py")?;
    let (_, tracer) = run.ready()?;
    for signal in RELAYED {
        kill_process(tracer, signal)?;
    }
    assert_eq!(run.value("got")?, EACH_ONCE);
    run.finish(0).map(drop)
}

fn a_signal_to_the_group_reaches_the_job_once() -> Result<()> {
    let scratch = Scratch::new()?;
    // With `setsid` the job has left the group, so the signals have to be relayed.
    for wrapper in ["", "setsid"] {
        let script = format!("exec gputrace -- {wrapper} python3 signals.py");
        let mut run = scratch.start(Streams::Pipes, &script)?;
        run.ready()?;
        for signal in RELAYED {
            kill_process_group(run.pid(), signal)?;
        }
        assert_eq!(run.value("got")?, EACH_ONCE, "{wrapper}");
        run.finish(0)?;
    }
    Ok(())
}

fn a_signal_through_timeout_reaches_the_job_once() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "timeout --preserve-status 60 gputrace -- python3 signals.py & echo $! >pid; wait $!";
    let mut run = scratch.start(Streams::Pipes, script)?;
    run.ready()?;
    // `timeout` treats SIGALRM as its time being up.
    scratch.run("kill -ALRM $(cat pid)", 0)?;
    assert_eq!(run.value("got")?, "SIGTERM");
    run.finish(0).map(drop)
}

fn terminal_keys_reach_the_job_once() -> Result<()> {
    let scratch = Scratch::new()?;
    let mut run = scratch.start(Streams::Terminal, "exec gputrace -- python3 signals.py")?;
    run.ready()?;
    run.send("\x03\x1c")?;
    assert_eq!(run.value("got")?, "SIGINT SIGQUIT");
    assert_mentions(&run.finish(0)?, &["Peak"]);
    Ok(())
}

fn a_signal_by_name_reaches_the_job_once() -> Result<()> {
    let scratch = Scratch::new()?;
    let mut run = scratch.start(Streams::Pipes, "exec gputrace -- python3 signals.py")?;
    run.ready()?;
    let script = format!(
        "set -e; p='pkill --session {}'
         $p -HUP gputrace; $p -INT -f gputrace; $p -TERM -f signals.py",
        run.pid()
    );
    scratch.run(&script, 0)?;
    assert_eq!(run.value("got")?, "SIGHUP SIGINT SIGTERM");
    run.finish(0).map(drop)
}

fn ctrl_z_and_fg_stop_and_resume_the_job() -> Result<()> {
    let scratch = Scratch::new()?;
    let job = r#"echo "ready $$ $PPID;"; read line </dev/tty; echo "read $line;"; exit 7"#;
    scratch.write("job", job)?;
    let mut shell = scratch.start(Streams::Terminal, "HISTFILE= exec bash --norc -i")?;
    shell.send("gputrace -- sh job\n")?;
    let (job, _) = shell.ready()?;
    shell.send("\x1a")?;
    shell.expect("Stopped")?;
    let state = || fs::read_to_string(format!("/proc/{job}/status")).unwrap_or_default();
    eventually("the job stops", || Ok(state().contains("(stopped)").then_some(())))?;
    shell.send("fg; exit $?\n")?;
    eventually("the job resumes", || Ok((!state().contains("(stopped)")).then_some(())))?;
    shell.send("hello\n")?;
    assert_eq!(shell.value("read ")?, "hello");
    shell.finish(7).map(drop)
}

/// Stops gputrace once it has forked, and lists its children. `None` if the job got away first.
fn stop_during_set_up() -> Result<Option<(Scratch, Dialogue, String)>> {
    let scratch = Scratch::new()?;
    let run = scratch.start(Streams::Pipes, "exec gputrace -- sh -c ': >ran; cat'")?;
    let list = format!("/proc/{0}/task/{0}/children", run.pid());
    let children = || fs::read_to_string(&list).unwrap_or_default();
    eventually("gputrace forks", || Ok((!children().is_empty()).then_some(())))?;
    kill_process(run.pid(), Signal::STOP)?;
    thread::sleep(Duration::from_millis(500));
    Ok((!scratch.has("ran")).then(|| (scratch, run, children())))
}
