//! A launched command behaves as it would without gputrace, and what cannot work is refused early.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rustix::process::{Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use crate::dialogue::{Dialogue, SIGNAL_RECORDER, Streams};
use crate::harness::{self, Need, trials};

const RELAYED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];
const EACH_ONCE: &str = "SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2";

/// A job that says who it is, and then waits to be killed.
const SLEEPER: &str = r#"sh -c 'echo "ready $$ $PPID;"; exec sleep 60'"#;

/// The system's own, since scripts get a plain `PATH` and may run as another user.
pub const PYTHON: Need = Need::Program("/usr/bin/python3");

pub fn trials() -> Vec<Trial> {
    [
        trials!(&[];
            streams_and_descriptors_pass_through,
            the_job_inherits_what_gputrace_did,
            the_exit_status_is_the_commands,
            a_signal_from_the_job_is_not_sent_back,
            a_hang_up_ends_the_job_and_writes_the_report,
            sigterm_and_sighup_still_write_the_report,
            the_job_outlives_a_killed_gputrace,
            survivors_are_listed_and_not_awaited,
            a_command_that_cannot_run_is_explained,
            an_unwritable_output_is_refused_before_the_job,
            a_bad_option_is_refused_before_the_job,
            a_missing_pid_is_refused,
            an_output_that_fails_at_the_end_spares_the_rest,
            an_older_report_keeps_its_link_and_mode,
            the_job_may_recreate_the_output_directory,
            an_output_may_be_a_fifo_or_standard_output,
            a_signal_ends_a_wait_for_a_fifo_reader,
            a_signal_during_set_up_prevents_the_job,
        ),
        trials!(&[PYTHON];
            a_signal_to_gputrace_reaches_the_job_once,
            a_signal_to_the_group_reaches_the_job_once,
            a_signal_through_timeout_reaches_the_job_once,
            terminal_keys_reach_the_job_once,
        ),
        trials!(&[PYTHON, Need::Program("pkill")];
            a_signal_by_name_reaches_the_job_once,
        ),
        trials!(&[Need::Program("bash")];
            ctrl_z_and_fg_stop_and_resume_the_job,
        ),
        trials!(&[Need::Root, Need::Program("unshare")];
            a_full_disk_leaves_the_older_report_whole,
        ),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A directory in which scripts find `gputrace` on their `PATH`, and `signals.py`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self> {
        let scratch = Self(tempfile::tempdir()?);
        fs::create_dir(scratch.path().join("bin"))?;
        symlink(harness::gputrace_path()?, scratch.path().join("bin/gputrace"))?;
        scratch.write("signals.py", SIGNAL_RECORDER)?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.path().join(name), text)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path().join(name)).with_context(|| format!("reading {name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.path().join(name).exists()
    }

    pub fn report(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.read("r.json")?)?)
    }

    fn start(&self, streams: Streams, script: &str) -> Result<Dialogue> {
        Dialogue::start(self.path(), streams, script)
    }

    /// Runs a script that must exit with `status`, and returns what it printed.
    fn run(&self, script: &str, status: i32) -> Result<String> {
        self.start(Streams::Pipes, script)?.finish(status)
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

fn eventually(what: &str, condition: impl Fn() -> bool) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn streams_and_descriptors_pass_through() -> Result<()> {
    let scratch = Scratch::new()?;
    scratch.write("job", "cat; echo to-stderr >&2; echo to-seven >&7")?;
    scratch.run("echo typed | gputrace -- sh job >out 2>err 7>seven", 0)?;
    assert_eq!(scratch.read("out")?, "typed\n");
    assert_mentions(&scratch.read("err")?, &["to-stderr\n", "Peak"]);
    assert_eq!(scratch.read("seven")?, "to-seven\n");
    Ok(())
}

fn the_job_inherits_what_gputrace_did() -> Result<()> {
    let scratch = Scratch::new()?;
    let views = [
        "grep -E '^(SigBlk|SigIgn|Umask|NSpgid|NSsid|Uid|Groups)' /proc/self/status",
        "cat /proc/self/limits",
        "ls /proc/self/fd",
    ];
    for signals in ["", "--ignore-signal=HUP,PIPE,CHLD --block-signal=USR1"] {
        for view in views {
            let script = format!(
                "ulimit -Sn 900; ulimit -Sl 32; umask 027
                 env {signals} {view} >bare
                 ln -sf /dev/null r.json
                 env {signals} gputrace -o r.json -- {view} >traced"
            );
            scratch.run(&script, 0)?;
            assert_ne!(scratch.read("bare")?, "");
            assert_eq!(scratch.read("traced")?, scratch.read("bare")?, "{signals}");
        }
    }
    Ok(())
}

fn the_exit_status_is_the_commands() -> Result<()> {
    let scratch = Scratch::new()?;
    for (job, status) in
        [("exit 0", 0), ("exit 42", 42), ("exit 255", 255), ("kill -KILL $$", 137), ("kill -40 $$", 168)]
    {
        scratch.run(&format!("exec gputrace -o r.json -- sh -c '{job}'"), status)?;
        assert_eq!(scratch.report()?["exit_code"], status, "{job}");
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

fn a_signal_from_the_job_is_not_sent_back() -> Result<()> {
    let script = "exec gputrace -- sh -c 'kill -USR1 $PPID; sleep 1'";
    Scratch::new()?.run(script, 0).map(drop)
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
    eventually("the job stops", || state().contains("(stopped)"))?;
    shell.send("fg; exit $?\n")?;
    eventually("the job resumes", || !state().contains("(stopped)"))?;
    shell.send("hello\n")?;
    assert_eq!(shell.value("read ")?, "hello");
    shell.finish(7).map(drop)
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

fn survivors_are_listed_and_not_awaited() -> Result<()> {
    let scratch = Scratch::new()?;
    // The survivor lives until its input closes, which is when this test ends.
    let job = r#"exec 3<&0; cat <&3 & until grep -qx cat /proc/$!/comm; do :; done; echo "survivor $!;""#;
    scratch.write("job", job)?;
    let mut run = scratch.start(Streams::Pipes, "exec gputrace -o r.json -- sh job")?;
    let survivor = run.value("survivor ")?;
    let output = run.finish(0)?;
    run.send("alive\n")?;
    run.expect("alive")?;

    let (_, listed) = output.split_once("Still running").context(output.clone())?;
    assert_mentions(listed, &[&survivor, "cat"]);
    let report = scratch.report()?;
    let processes = report["processes"].as_array().context("processes")?;
    let running: Vec<_> = processes
        .iter()
        .filter(|process| process["running"] == true)
        .map(|process| (process["pid"].to_string(), process["name"].as_str()))
        .collect();
    assert_eq!(running, [(survivor, Some("cat"))]);
    Ok(())
}

fn a_command_that_cannot_run_is_explained() -> Result<()> {
    let scratch = Scratch::new()?;
    scratch.write("plain", "true")?;
    scratch.run("echo '#!/no/such/interpreter' >orphan; chmod +x orphan", 0)?;
    scratch.write("r.json", "older")?;
    for (command, status, phrases) in [
        ("no-such-command", 127, ["not found in PATH", "full path"]),
        ("./absent", 127, ["not found", "check the path"]),
        ("plain", 127, ["not found in PATH", "write ./plain"]),
        ("./orphan", 127, ["interpreter", "#!"]),
        ("./plain", 126, ["permission denied", "chmod +x"]),
        ("./bin", 126, ["directory", "name a program"]),
    ] {
        let output = scratch.run(&format!("exec gputrace -o r.json -- {command}"), status)?;
        assert_mentions(&output, &[command]);
        assert_mentions(&output, &phrases);
        assert_eq!(scratch.read("r.json")?, "older");
    }
    Ok(())
}

fn an_unwritable_output_is_refused_before_the_job() -> Result<()> {
    let scratch = Scratch::new()?;
    scratch.run("mkdir folder.json && ln -s absent/r.json link.json", 0)?;
    for (path, phrases) in [
        ("absent/r.json", ["No such file", "create its directory"]),
        ("link.json", ["No such file", "create its directory"]),
        ("folder.json", ["directory", "name of a file"]),
        ("signals.py/r.json", ["Not a directory", "another path"]),
    ] {
        let output = scratch.run(&format!("exec gputrace -o {path} -- touch ran"), 125)?;
        assert_mentions(&output, &[path]);
        assert_mentions(&output, &phrases);
        assert!(!scratch.has("ran"));
    }
    Ok(())
}

fn a_bad_option_is_refused_before_the_job() -> Result<()> {
    let scratch = Scratch::new()?;
    let output = scratch.run("exec gputrace --no-such-option -- touch ran", 125)?;
    assert_mentions(&output, &["--no-such-option", "--help"]);
    assert!(!scratch.has("ran"));
    Ok(())
}

fn a_missing_pid_is_refused() -> Result<()> {
    // Linux gives no pid this large.
    let output = Scratch::new()?.run("exec gputrace --pid 4194304", 125)?;
    assert_mentions(&output, &["4194304", "process", "; "]);
    Ok(())
}

fn an_output_that_fails_at_the_end_spares_the_rest() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "ln -s /dev/full full.json; exec gputrace -o full.json -o r.json -- touch ran";
    let output = scratch.run(script, 125)?;
    assert!(output.starts_with("gputrace:"), "{output}");
    assert_mentions(&output, &["Peak", "full.json", "No space left", "free some"]);
    assert!(scratch.has("ran"));
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn a_full_disk_leaves_the_older_report_whole() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkdir disk; mount -t tmpfs -o size=64k tmpfs disk; echo older >disk/r.json
                  gputrace -o disk/r.json -- sh -c 'cat /dev/zero >disk/fill; true'
                  echo \"status $?;\"; cp disk/r.json kept; ls -A disk >listing";
    scratch.write("script", script)?;
    let output = scratch.run("unshare --mount sh script", 0)?;
    assert_mentions(&output, &["status 125;", "cannot write disk/r.json"]);
    assert_eq!(scratch.read("kept")?, "older\n");
    assert_eq!(scratch.read("listing")?, "fill\nr.json\n");
    Ok(())
}

fn an_older_report_keeps_its_link_and_mode() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "set -e; seq 100000 >r.json; chmod 600 r.json; ln -s r.json latest.json
                  gputrace -o latest.json -- true; stat -c '%F %a' r.json latest.json";
    let output = scratch.run(script, 0)?;
    assert_mentions(&output, &["regular file 600\nsymbolic link"]);
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn the_job_may_recreate_the_output_directory() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkdir out; gputrace -o out/r.json -- sh -c 'rmdir out && mkdir out' && mv out/r.json .";
    scratch.run(script, 0)?;
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn an_output_may_be_a_fifo_or_standard_output() -> Result<()> {
    let scratch = Scratch::new()?;
    // The FIFO's reader arrives only once the job is running.
    let script = "mkfifo fifo.json started; ln -s /dev/stdout stdout.json
                  timeout 60 sh -c 'cat started; cat fifo.json' >r.json &
                  gputrace -o fifo.json -o stdout.json -- sh -c ': >started; echo first' >out &&
                  wait";
    scratch.run(script, 0)?;
    assert_eq!(scratch.report()?["exit_code"], 0);
    let report = scratch.read("r.json")?;
    assert_eq!(scratch.read("out")?, format!("first\n{report}"));
    Ok(())
}

fn a_signal_ends_a_wait_for_a_fifo_reader() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkfifo r.json; exec gputrace -o r.json -- sh -c 'echo \"ready $$ $PPID;\"'";
    let mut run = scratch.start(Streams::Pipes, script)?;
    let (job, tracer) = run.ready()?;
    eventually("the job ends", || !Path::new(&format!("/proc/{job}")).exists())?;
    kill_process(tracer, Signal::TERM)?;
    run.finish(-15).map(drop)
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
            eventually("gputrace's children end", || !alive())?;
        }
        assert!(!scratch.has("ran"));
    }
    Ok(())
}

/// Stops gputrace once it has forked, and lists its children. `None` if the job got away first.
fn stop_during_set_up() -> Result<Option<(Scratch, Dialogue, String)>> {
    let scratch = Scratch::new()?;
    let run = scratch.start(Streams::Pipes, "exec gputrace -- sh -c ': >ran; cat'")?;
    let list = format!("/proc/{0}/task/{0}/children", run.pid());
    let children = || fs::read_to_string(&list).unwrap_or_default();
    eventually("gputrace forks", || !children().is_empty())?;
    kill_process(run.pid(), Signal::STOP)?;
    thread::sleep(Duration::from_millis(500));
    Ok((!scratch.has("ran")).then(|| (scratch, run, children())))
}
