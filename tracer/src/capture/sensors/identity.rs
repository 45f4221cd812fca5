//! Finds which workload a process belongs to, from its cgroup and the node's own files.

use std::{fs, io::Read, os::unix::fs::MetadataExt, path::Path};

use super::processes::stat;
use crate::{
    capture::discover::mapping::open_regular,
    model::{
        Pid,
        workload::{Identity, Kind},
    },
};

/// As the container engines print an id.
const SHORT_ID: usize = 12;
/// Programs that start a job's ranks, and so stand for the whole job.
const LAUNCHERS: [&str; 9] =
    ["python", "pt_elastic", "torchrun", "deepspeed", "accelerate", "mpirun", "mpiexec", "orted", "prte"];
const MAX_LAUNCHER_DEPTH: usize = 8;

/// What the paths of a process's cgroups say.
#[derive(Debug, PartialEq)]
enum Membership<'a> {
    Pod { uid: String, container: &'a str },
    Container(Kind, &'a str),
    Named(Kind, &'a str),
}

/// Cheap, and enough to tell whether the workload is known. `name` is the process's own.
pub fn locate(pid: Pid, name: &str) -> Identity {
    let cgroups = fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let cgroups = String::from_utf8_lossy(&cgroups);
    let memberships: Vec<_> =
        cgroups.lines().filter_map(|line| membership(line.splitn(3, ':').nth(2)?)).collect();
    // Under version 1, a batch job is its scheduler's unit in one hierarchy and itself in another.
    let identity =
        match memberships.iter().min_by_key(|found| matches!(found, Membership::Named(Kind::Systemd, _))) {
            // The pod's own id stands here until `describe` finds its name.
            Some(Membership::Pod { uid, container }) => {
                Identity { pod: Some(uid.clone()), ..Identity::new(Kind::Kubernetes, *container) }
            }
            Some(Membership::Container(kind, id) | Membership::Named(kind, id)) => Identity::new(*kind, *id),
            None => launcher(pid, name),
        };
    Identity { uid: owner(pid), ..identity }
}

/// Adds the names, and shortens a container's id.
pub fn describe(mut identity: Identity) -> Identity {
    match identity.kind {
        Kind::Kubernetes => name_pod(&mut identity),
        Kind::Docker => identity.name = docker_name(&identity.id),
        _ => {}
    }
    if matches!(identity.kind, Kind::Kubernetes | Kind::Docker | Kind::Podman) {
        identity.id.truncate(SHORT_ID);
    }
    // Not through NSS, whose directory server could hang with the sink's lock held.
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let name = |uid: u32| {
        let named = accounts
            .lines()
            .map(|line| line.split(':').collect::<Vec<_>>())
            .find(|fields| fields.get(2) == Some(&&*uid.to_string()));
        named.map_or(uid.to_string(), |fields| fields[0].to_owned())
    };
    Identity { user: identity.uid.map(name), ..identity }
}

/// The real user, which the owner of its `/proc` entry is not for an undumpable process.
fn owner(pid: Pid) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok())
}

fn membership(path: &str) -> Option<Membership<'_>> {
    let mut parts: Vec<&str> = path.split('/').collect();
    // Whoever is given a subtree names what is beneath it, so only its top can be believed.
    if let Some(top) = parts.iter().position(|part| container_id(part).is_some()) {
        parts.truncate(top + 1);
    }
    let above_users = parts.iter().take_while(|part| !part.starts_with("user@"));
    let mut in_slurm = above_users.skip_while(|part| !part.starts_with("slurm"));
    if let Some(job) = in_slurm.find_map(|part| part.strip_prefix("job_"))
        && job.parse::<u64>().is_ok()
    {
        return Some(Membership::Named(Kind::Slurm, job));
    }
    let is_users_own = parts.iter().any(|part| part.starts_with("user@"));
    // From a pod's own cgroup namespace, the ancestors that it shares with another are only `..`.
    let is_kubelets = parts.iter().any(|part| part.contains("kubepods")) || path.starts_with("/../");
    let pod = parts.iter().find_map(|part| pod_uid(part)).filter(|_| is_kubelets && !is_users_own);
    match (pod, parts.last().and_then(|part| Some((part, container_id(part)?)))) {
        (Some(uid), Some((_, container))) => Some(Membership::Pod { uid, container }),
        (_, Some((part, id))) => Some(Membership::Container(
            if part.starts_with("libpod") { Kind::Podman } else { Kind::Docker },
            id,
        )),
        _ => parts
            .iter()
            .find(|part| part.ends_with(".service") && !part.starts_with("user@"))
            .map(|unit| Membership::Named(Kind::Systemd, unit)),
    }
}

/// As in `docker-ID.scope`, `cri-containerd-ID.scope` or a bare `ID`.
fn container_id(part: &str) -> Option<&str> {
    let id = part.strip_suffix(".scope").unwrap_or(part).rsplit(['-', ':']).next()?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) && !part.contains("conmon"))
        .then_some(id)
}

/// As in `podUID` or `kubepods-burstable-podUID.slice`, where the dashes have become underscores.
fn pod_uid(part: &str) -> Option<String> {
    let (_, uid) = part.split(".slice").next()?.rsplit_once("pod")?;
    (uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || b"-_".contains(&byte)))
        .then(|| uid.replace('_', "-"))
}

/// The kubelet names its log folders `NAMESPACE_POD_UID`, and its links to them
/// `POD_NAMESPACE_CONTAINER-ID.log`.
fn name_pod(identity: &mut Identity) {
    let find = |directory: &str, ending: String| {
        let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let start =
            entries.find_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(&ending)?.to_owned()))?;
        Some(start.split('_').map(str::to_owned).collect::<Vec<_>>())
    };
    if let Some([pod, namespace, container]) =
        find("/var/log/containers", format!("-{}.log", identity.id)).as_deref()
    {
        (identity.namespace, identity.pod, identity.name) =
            (Some(namespace.clone()), Some(pod.clone()), Some(container.clone()));
    } else if let Some([namespace, pod]) =
        find("/var/log/pods", format!("_{}", identity.pod.as_deref().unwrap_or_default())).as_deref()
    {
        (identity.namespace, identity.pod) = (Some(namespace.clone()), Some(pod.clone()));
    }
}

fn docker_name(id: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Configuration {
        #[serde(rename = "Name")]
        name: String,
    }
    let file = open_regular(&Path::new("/var/lib/docker/containers").join(id).join("config.v2.json"))?;
    let configuration: Configuration =
        serde_json::from_reader(std::io::BufReader::new(file.take(1 << 20))).ok()?;
    Some(configuration.name.trim_start_matches('/').to_owned())
}

fn launcher(pid: Pid, name: &str) -> Identity {
    let (mut top, mut top_name) = (pid, name.to_owned());
    let user = |pid: Pid| fs::metadata(format!("/proc/{pid}")).ok().map(|entry| entry.uid());
    for _ in 0..MAX_LAUNCHER_DEPTH {
        let Some(parent) = stat(top).and_then(|own| stat(own.ppid as Pid)) else { break };
        if !LAUNCHERS.iter().any(|launcher| parent.comm.starts_with(launcher))
            || user(parent.pid as Pid) != user(pid)
        {
            break;
        }
        (top, top_name) = (parent.pid as Pid, parent.comm);
    }
    Identity { name: Some(top_name), ..Identity::new(Kind::Process, top.to_string()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn each_runtime_is_known_by_its_cgroup_under_either_driver() {
        let id = "ab".repeat(32);
        let uid = "0a1b2c3d-1111-2222-3333-444455556666";
        let pod = || Some(Membership::Pod { uid: uid.to_owned(), container: &id });
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (path, expected) in [
            (format!("/kubepods/burstable/pod{uid}/{id}"), pod()),
            (format!("/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"), pod()),
            (format!("/../../{slice}/crio-{id}.scope/container"), pod()),
            (format!("/../../pod{uid}/{id}"), pod()),
            (format!("/docker/{id}"), Some(Membership::Container(Kind::Docker, &id))),
            (format!("/system.slice/docker-{id}.scope"), Some(Membership::Container(Kind::Docker, &id))),
            (
                format!("/user.slice/user@1000.service/libpod-{id}.scope/container"),
                Some(Membership::Container(Kind::Podman, &id)),
            ),
            ("/slurm/uid_1000/job_4242/step_0/task_0".into(), Some(Membership::Named(Kind::Slurm, "4242"))),
            (
                "/system.slice/slurmstepd.scope/job_4242/step_batch".into(),
                Some(Membership::Named(Kind::Slurm, "4242")),
            ),
            ("/system.slice/vllm.service".into(), Some(Membership::Named(Kind::Systemd, "vllm.service"))),
            ("/user.slice/user-1000.slice/session-3.scope".into(), None),
            ("/user.slice/user@1000.service/slurm/job_4242".into(), None),
        ] {
            assert_eq!(membership(&path), expected, "{path}");
        }
    }

    #[test]
    fn fuzz_the_cgroups_that_a_job_makes_beneath_its_own() {
        fuzz::run(2000, |dice| {
            let [id, other_id] = ["ab", "cd"].map(|pair| pair.repeat(32));
            let [pod, other_pod] = ["1", "2"].map(|digit| format!("pod{}", digit.repeat(32)));
            let own = dice.pick(&[
                format!("/kubepods/burstable/{pod}/{id}"),
                format!("/../../{pod}/crio-{id}.scope"),
                format!("/system.slice/docker-{id}.scope"),
                format!("/user.slice/user@1000.service/libpod-{id}.scope"),
                "/system.slice/slurmstepd.scope/job_4242".into(),
            ]);
            let names = ["kubepods", &other_pod, &other_id, "slurm", "job_7", "user@0.service", "a.service"];
            let beneath: Vec<_> = (0..dice.below(6)).map(|_| dice.pick(&names)).collect();
            let path = format!("{own}/{}", dice.garble_text(&beneath.join("/"), &["/", ".scope", "-", ":"]));
            assert_eq!(membership(&path), membership(&own), "{path}");

            // An id becomes part of a path that is opened.
            let path = dice.garble_text(&path, &["/", "..", ".slice", ".scope", "pod", "-", ":"]);
            let Some(Membership::Pod { container: id, .. } | Membership::Container(_, id)) =
                membership(&path)
            else {
                return false;
            };
            assert!(id.len() == 64 && id.chars().all(|digit| digit.is_ascii_hexdigit()), "{path}");
            true
        });
    }
}
