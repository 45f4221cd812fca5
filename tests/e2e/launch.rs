//! A launched command behaves as it would without gputrace, and what cannot work is refused early.

use anyhow::{Context, Result};
use libtest_mimic::Trial;

use crate::dialogue::Streams;
use crate::harness::trials;
use crate::report::assert_mentions;
use crate::scratch::Scratch;

pub fn trials() -> Vec<Trial> {
    trials![&[];
        streams_and_descriptors_pass_through,
        the_job_inherits_what_gputrace_did,
        the_exit_status_is_the_commands,
        survivors_are_listed_and_not_awaited,
        a_command_that_cannot_run_is_explained,
        a_bad_option_is_refused_before_the_job,
        a_missing_pid_is_refused,
    ]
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
