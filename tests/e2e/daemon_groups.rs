//! The daemon groups processes into workloads, and names them with nothing private or harmful.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, Gpu, MIB};

use crate::cgroup::Cgroup;
use crate::fleet_host::{FleetHost, NEEDS};
use crate::harness::{Machine, Need, trials};

const NOW: &str = "gputrace_gpu_allocations_bytes";
const POD: &str = "0a1b2c3d-1111-2222-3333-444455556666";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![NEEDS;
        a_process_tree_is_one_workload,
        a_launchers_ranks_are_one_workload,
        labels_hold_no_arguments_and_odd_names_stay_text,
    ];
    trials.extend(trials![&[NEEDS, &[Need::MemoryCgroup]].concat(); cgroups_name_their_workloads]);
    trials
}

fn cgroups_name_their_workloads() -> Result<()> {
    let [contained, logless, docker, podman] = ["a1", "b2", "c3", "d4"].map(|pair| pair.repeat(32));
    let pod = |container| format!("kubepods/pod{POD}/{container}");
    let in_pod = [("kind", "kubernetes"), ("namespace", "team"), ("pod", "trainer-0")];
    let cases = [
        (pod(&contained), &contained[..12], [&in_pod[..], &[("name", "main")]].concat()),
        (pod(&logless), &logless[..12], in_pod.to_vec()),
        (format!("docker-{docker}.scope"), &docker[..12], vec![("kind", "docker"), ("name", "web")]),
        (format!("libpod-{podman}.scope"), &podman[..12], vec![("kind", "podman")]),
        ("slurm/uid_0/job_4242/step_0".into(), "4242", vec![("kind", "slurm")]),
        ("system.slice/vllm.service".into(), "vllm.service", vec![("kind", "systemd")]),
    ];
    let host = FleetHost::new(Machine::new()?)?;
    for folder in [
        "log/containers",
        &format!("log/pods/team_trainer-0_{POD}"),
        &format!("lib/docker/containers/{docker}"),
    ] {
        fs::create_dir_all(host.path(&format!("/var/{folder}")))?;
    }
    fs::write(host.path(&format!("/var/log/containers/trainer-0_team_main-{contained}.log")), "")?;
    fs::write(
        host.path(&format!("/var/lib/docker/containers/{docker}/config.v2.json")),
        r#"{"Name": "/web"}"#,
    )?;
    let daemon = host.daemon(&[])?;

    for (path, workload, mut labels) in cases {
        let mut cgroups = vec![Cgroup::new()?];
        for name in path.split('/') {
            cgroups.insert(0, cgroups[0].named(name)?);
        }
        // Two unrelated processes, of which only the cgroup makes one workload.
        let start = |size| {
            let job = host.inside(&host.machine.script(&format!("device 0 alloc a {size} wait ready")));
            host.machine.start_ready(&cgroups[0].confine(job))
        };
        let jobs = [start("1G")?, start("64M")?];
        let scrape = daemon.await_value(NOW, &[("workload", workload)], GIB + 64 * MIB)?;
        let uuid = Gpu::uuid(0);
        labels.extend([("workload", workload), ("user", "root"), ("gpu", "0"), ("uuid", &uuid)]);
        let actual = &scrape.select(NOW, &[("workload", workload)])[0].labels;
        let actual: BTreeMap<_, _> = actual.iter().map(|(label, value)| (&**label, &**value)).collect();
        assert_eq!(actual, labels.into_iter().collect(), "{path}");
        for mut job in jobs {
            job.finish(0)?;
        }
    }
    Ok(())
}

fn a_process_tree_is_one_workload() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let script = "device 0 alloc a 1G say ready fork { exec { device 0 alloc b 2G wait child } } join";
    let (_tree, pid) = host.start_ready(&host.machine.script(script))?;
    let (_other, other) = host.start_ready(&host.machine.script("device 0 alloc a 4G wait ready"))?;
    daemon.await_value(NOW, &[("kind", "process"), ("workload", &pid), ("name", "workload")], 3 * GIB)?;
    let scrape = daemon.await_value(NOW, &[("workload", &other)], 4 * GIB)?;
    assert_eq!(scrape.select(NOW, &[]).len(), 2, "{scrape}");
    Ok(())
}

fn a_launchers_ranks_are_one_workload() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let rank = "fork { exec { device 0 alloc a 1G wait rank } }";
    let mut job = host.machine.script(&format!("say ready {rank} {rank} join"));
    job[0] = host.machine.copy_in(&host.machine.workloads.scripted, "torchrun")?.into();
    let (_launcher, pid) = host.start_ready(&job)?;
    daemon.await_value(NOW, &[("workload", &pid), ("name", "torchrun")], 2 * GIB)?;
    Ok(())
}

fn labels_hold_no_arguments_and_odd_names_stay_text() -> Result<()> {
    let host = FleetHost::new(Machine::new()?.with("ACCESS_TOKEN", "private-value"))?;
    let daemon = host.daemon(&[])?;
    let mut job = host.machine.script("say private-word device 0 alloc a 1G wait ready");
    job[0] = host.machine.copy_in(&host.machine.workloads.scripted, "a\"} 1\nb{c=\"\\\x1b")?.into();
    let (_job, pid) = host.start_ready(&job)?;
    let scrape = daemon.await_value(NOW, &[("workload", &pid)], GIB)?;
    let name = &scrape.select(NOW, &[])[0].labels["name"];
    assert!(name.starts_with("a\"} 1") && name.contains("b{c=\"\\"), "{name:?}");
    assert!(!name.contains(char::is_control), "{name:?}");
    assert!(!scrape.text.contains("private-"), "{scrape}");
    Ok(())
}
