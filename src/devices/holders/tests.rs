use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::*;
use crate::devices::{
    cordons::{GpuResource, GpuResources},
    resource::{Device, Grant, Resource},
};

/// GPUs are named by one letter, with which each of their IDs begins.
struct PlainResource(Vec<Device>);

impl Resource for PlainResource {
    fn devices(&self) -> &[Device] {
        &self.0
    }

    fn allocate(&self, _: &[String]) -> Result<Grant, String> {
        Ok(Grant::default())
    }
}

impl GpuResource for PlainResource {
    fn gpu_of(&self, index: usize) -> Option<&str> {
        self.0.get(index).map(|device| &device.id[..1])
    }
}

/// Each word is `ID=RESOURCE`, with `*N` for replicas, and `!` for a daemon.
fn routes(words: &str) -> Routes {
    let mut routes = Routes::new();
    for word in words.split_whitespace() {
        let (id, rest) = word.trim_end_matches('!').split_once('=').unwrap();
        let (resource, replicas) = rest.split_once('*').unwrap_or((rest, ""));
        routes.entry(id[..1].into()).or_default().push(Route {
            resource: resource.into(),
            id: id.into(),
            replicas: replicas.parse().ok(),
            has_daemon: word.ends_with('!'),
            is_dra: resource == "dra",
        });
    }
    routes
}

/// Each word is `ID=RESOURCE`.
fn holders(words: &str) -> Vec<Holder> {
    let holder = |word: &str| {
        let (id, resource) = word.split_once('=').unwrap();
        let pod = PodRef {
            namespace: "ns".into(),
            name: format!("has-{id}"),
            uid: String::new(),
        };
        Holder {
            gpu: id[..1].into(),
            device: id[..1].into(),
            assignment: Assignment {
                pod,
                resource: resource.into(),
                id: id.into(),
            },
        }
    };
    words.split_whitespace().map(holder).collect()
}

/// With `None` for `held`, the holders are unknown.
fn offer(owners: &mut GpuOwners, wanted: &str, held: Option<&str>) -> GpuResources {
    let (wanted, held) = (routes(wanted), held.map(holders));
    owners.update(
        &wanted,
        Usage {
            holders: held.as_deref().unwrap_or_default(),
            doubt: held.is_none().then_some("no kubelet"),
            is_config_known: true,
            read_at: Instant::now(),
            published: Some(&[].into()),
        },
    );
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for route in wanted.into_values().flatten().filter(|it| !it.is_dra) {
        let listed = route.ids().into_iter().map(|id| Device {
            id,
            healthy: true,
            numa_node: None,
        });
        devices.entry(route.resource).or_default().extend(listed);
    }
    let resource = |(name, devices)| {
        (
            name,
            Arc::new(PlainResource(devices)) as Arc<dyn GpuResource>,
        )
    };
    owners.restrict(devices.into_iter().map(resource).collect())
}

/// An unhealthy device is in brackets.
fn shown(resources: &GpuResources) -> String {
    let id = |it: &Device| {
        if it.healthy {
            it.id.clone()
        } else {
            format!("({})", it.id)
        }
    };
    let line = |(name, it): (_, &Arc<dyn GpuResource>)| {
        format!(
            "{name}: {}",
            it.devices().iter().map(id).collect::<Vec<_>>().join(" ")
        )
    };
    resources.iter().map(line).collect::<Vec<_>>().join("; ")
}

#[test]
fn a_change_reaches_each_gpu_once_its_holders_are_gone() {
    let whole = "a=gpu b=gpu";
    for (case, before, after, held, waiting) in [
        (
            "a new name",
            whole,
            "a=new*2 b=new*2",
            "a=gpu",
            "gpu: (a); new: b0 b1",
        ),
        (
            "replicas",
            whole,
            "a=gpu*2 b=gpu*2",
            "a=gpu",
            "gpu: b0 b1 (a)",
        ),
        (
            "more replicas",
            "a=gpu*2",
            "a=gpu*3",
            "a1=gpu",
            "gpu: (a0) (a1)",
        ),
        (
            "a daemon",
            "a=gpu*2",
            "a=gpu*2!",
            "a0=gpu",
            "gpu: (a0) (a1)",
        ),
        ("partitions", "a=gpu", "ax=mig ay=mig", "a=gpu", "gpu: (a)"),
        (
            "another plugin's pod",
            "",
            "a=gpu*2 b=gpu*2",
            "a=gpu",
            "gpu: b0 b1 (a)",
        ),
        (
            "a daemon's other GPU",
            "a=gpu*2! b=gpu*2!",
            "a=gpu*2! b=gpu",
            "a0=gpu",
            "gpu: (a0) (a1) (b0) (b1)",
        ),
        (
            "a daemon's first start",
            whole,
            "a=gpu*2! b=gpu*2!",
            "a=gpu",
            "gpu: (a) (b)",
        ),
    ] {
        let [unchanged, free] = [before, after]
            .map(|it| shown(&offer(&mut GpuOwners::new(Routes::new()), it, Some(""))));
        let owners = &mut GpuOwners::new(routes(before));
        assert_eq!(shown(&offer(owners, after, Some(held))), waiting, "{case}");
        assert!(
            owners
                .wait_of("a")
                .unwrap()
                .to_string()
                .contains("ns/has-a"),
            "{case}"
        );
        offer(owners, after, None);
        assert!(owners.wait_of("a").is_some(), "{case}");
        if !before.is_empty() {
            let restarted = &mut GpuOwners::new(routes(before));
            offer(restarted, after, Some(held));
            assert_eq!(
                shown(&offer(restarted, before, Some(held))),
                unchanged,
                "{case}, undone"
            );
        }
        assert_eq!(shown(&offer(owners, after, Some(""))), free, "{case}");
    }
}

#[test]
fn what_no_holder_is_affected_by_applies_at_once() {
    for (before, after, held, offered) in [
        ("", "a=gpu*2!", Some("a1=gpu"), "gpu: a0 a1"),
        (
            "ax=mig ay=mig",
            "ax=mig az=big",
            Some("ax=mig"),
            "big: az; mig: ax",
        ),
        ("a=gpu", "a=gpu b=gpu", None, "gpu: a b"),
        ("a=gpu", "a=gpu*2", None, "gpu: (a)"),
    ] {
        assert_eq!(
            shown(&offer(&mut GpuOwners::new(routes(before)), after, held)),
            offered
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_allocation_and_a_change_that_cross_cannot_both_have_the_gpu() {
    let owners = &mut GpuOwners::new(Routes::new());
    let old = offer(owners, "a=gpu b=gpu", Some(""));
    old["gpu"].allocate(&["a".into()]).unwrap();
    let sliced = "a=new*2 b=new*2";
    assert_eq!(
        shown(&offer(owners, sliced, Some(""))),
        "gpu: (a); new: b0 b1"
    );
    for id in ["a", "b"] {
        let refusal = old["gpu"].allocate(&[id.into()]).unwrap_err();
        assert_eq!(refusal, format!("{id} is no longer offered in this way"));
    }
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(shown(&offer(owners, sliced, Some(""))), "new: a0 a1 b0 b1");
}

#[test]
fn a_gpu_that_waits_for_its_first_route_is_on_record_without_one() {
    let owners = &mut GpuOwners::new(Routes::new());
    offer(owners, "a=gpu*2!", Some("a=gpu"));
    assert_eq!(owners.routes(), [("a".into(), Vec::new())].into());
}

#[tokio::test(start_paused = true)]
async fn a_gpu_leaves_dra_only_once_the_scheduler_cannot_have_given_it_out() {
    let owners = &mut GpuOwners::new(routes("a=dra"));
    let mut wait = |held, published: Option<&[&str]>| {
        let published = published.map(|ids| ids.iter().map(|&id| id.to_owned()).collect());
        let usage = Usage {
            holders: &holders(held),
            doubt: None,
            is_config_known: true,
            read_at: Instant::now(),
            published: published.as_ref(),
        };
        owners.update(&routes("a=gpu"), usage);
        owners
            .wait_of("a")
            .map(|it| it.to_string())
            .unwrap_or_default()
    };
    assert_eq!(wait("", None), "for it to leave the ResourceSlice");
    assert_eq!(wait("", Some(&["a"])), "for it to leave the ResourceSlice");
    assert_eq!(wait("", Some(&[])), "for the kubelet to list a new pod");
    tokio::time::advance(Duration::from_secs(4)).await;
    assert_eq!(wait("a=dra", Some(&[])), "for these pods to end: ns/has-a");
    assert_eq!(wait("", Some(&[])), "");
}

#[test]
fn a_gpu_goes_to_dra_only_once_it_is_known_to_be_free() {
    for before in ["", "a=gpu"] {
        let owners = &mut GpuOwners::new(routes(before));
        for held in [None, Some("a=gpu"), None] {
            offer(owners, "a=dra", held);
            assert!(owners.routes()["a"].iter().all(|it| !it.is_dra), "{before}");
        }
        assert_eq!(shown(&offer(owners, "a=dra", Some(""))), "");
        assert_eq!(owners.routes(), routes("a=dra"));
    }
}

#[test]
fn no_gpu_changes_owner_by_a_config_that_only_stands_in() {
    let owners = &mut GpuOwners::new(routes("a=dra"));
    for (is_config_known, expected) in [(false, "a=dra b=gpu"), (true, "a=gpu b=gpu")] {
        let usage = Usage {
            holders: &[],
            doubt: None,
            is_config_known,
            read_at: Instant::now(),
            published: Some(&[].into()),
        };
        owners.update(&routes("a=gpu b=gpu"), usage);
        assert_eq!(owners.routes(), routes(expected));
    }
}
