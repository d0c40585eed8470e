//! The master's certificate and its CA can change while it runs, without locking any worker out.

use std::{sync::Arc, time::Duration};

use data_encoding::BASE64;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::Instant};
use tokio_rustls::TlsConnector;

use crate::support::{Cluster, Host, Master, feature, nodemark, run, until, until_equal};

const SECRETS: &str = "/api/v1/namespaces/nodemark/secrets";
const SECRET: &str = "/api/v1/namespaces/nodemark/secrets/nodemark-ca";
const CONFIG_MAP: &str = "/api/v1/namespaces/nodemark/configmaps/nodemark-ca";
const EXPIRY: &str = "certificate_expiry_timestamp_seconds";
const OVERLAP: Duration = Duration::from_secs(2);
const SHORT_OVERLAP: &str = "--ca-overlap=2s";

/// Stores a ten-year CA of this age in the Secret, with no rotation under way, and returns its
/// certificate.
async fn store_ca(cluster: &Cluster, age_in_days: i64) -> String {
    let mut params = CertificateParams::default();
    (params.distinguished_name).push(DnType::CommonName, "nodemark CA");
    let made = time::OffsetDateTime::now_utc() - time::Duration::days(age_in_days);
    params.not_before = made - time::Duration::days(1);
    params.not_after = made + time::Duration::days(3650);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = KeyPair::generate().unwrap();
    let pem = params.self_signed(&key).unwrap().pem();
    for object in [SECRET, CONFIG_MAP] {
        cluster.request("DELETE", object, &Value::Null).await;
    }
    let secret = json!({
        "metadata": {"name": "nodemark-ca", "annotations": {"nodemark.io/format": "1"}},
        "type": "kubernetes.io/tls",
        "stringData": {"tls.crt": pem, "tls.key": key.serialize_pem()},
    });
    cluster.send("POST", SECRETS, secret).await;
    pem
}

/// The CA bundle in the ConfigMap, or an empty string if there is no ConfigMap.
async fn published(cluster: &Cluster) -> String {
    let (_, map) = cluster.request("GET", CONFIG_MAP, &Value::Null).await;
    map["data"]["ca.crt"].as_str().unwrap_or_default().into()
}

fn stored(secret: &Value, key: &str) -> String {
    String::from_utf8(
        BASE64
            .decode(secret["data"][key].as_str().unwrap().as_bytes())
            .unwrap(),
    )
    .unwrap()
}

/// Whether a client that trusts `bundle` can connect just now.
async fn is_trusted(master: &Master, bundle: &str) -> bool {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
    #[expect(deprecated, reason = "ring is the only provider here")]
    let config = rustls::ClientConfig::builder()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect(&master.address).await.unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    let name = "nodemark-master".try_into().unwrap();
    connector.connect(name, stream).await.is_ok()
}

/// Waits until `old` is neither published nor served, and returns the new bundle. Throughout, a
/// client must be able to connect even if its copy of the ConfigMap lags by a quarter of the
/// overlap.
async fn until_rotated(cluster: &Cluster, masters: &[&Master], old: &str) -> String {
    let mut copies = vec![(Instant::now(), old.to_owned())];
    until("the old CA is gone", async || {
        let newest = published(cluster).await;
        copies.push((Instant::now(), newest.clone()));
        let lagging = copies.iter().rfind(|it| it.0.elapsed() > OVERLAP / 4);
        let lagging = &lagging.unwrap_or(&copies[0]).1;
        for master in masters {
            assert!(
                is_trusted(master, lagging).await,
                "a slow worker is locked out"
            );
            assert!(
                is_trusted(master, &newest).await,
                "a quick worker is locked out"
            );
        }
        !newest.contains(old)
    })
    .await;
    for master in masters {
        assert!(!is_trusted(master, old).await);
    }
    published(cluster).await
}

#[tokio::test]
async fn two_masters_rotate_the_ca_without_breaking_streams_or_locking_workers_out() {
    let cluster = Cluster::acquire().await;
    let old = store_ca(&cluster, 0).await;
    let flags = [SHORT_OVERLAP, "--ca-lifetime=100h"];
    let leader = Master::start(&cluster, &flags).await;
    leader.until_metric("leader", 1).await;
    let standby = Master::start(&cluster, &flags).await;
    let host = Host::new(&cluster, "n0").await;
    let worker = host.worker(&leader).await;

    // An admin deletes the Secret, as after a leak. The second deletion comes during a rotation, so
    // the next key must be discarded too.
    let mut leaked = Vec::new();
    for _ in 0..2 {
        leaked.push(cluster.send("GET", SECRET, Value::Null).await["data"].take());
        cluster.send("DELETE", SECRET, Value::Null).await;
        until("the Secret is back", async || {
            cluster.request("GET", SECRET, &Value::Null).await.0 == 200
        })
        .await;
    }
    let new = until_rotated(&cluster, &[&leader, &standby], &old).await;

    // After the rotation, the Secret holds exactly the two keys of format 1.
    let secret = cluster.get(SECRET).await;
    assert_eq!(secret["metadata"]["annotations"]["nodemark.io/format"], "1");
    assert_eq!(secret["data"].as_object().unwrap().len(), 2);
    assert_eq!(stored(&secret, "tls.crt"), new);
    let key = secret["data"]["tls.key"].as_str().unwrap();
    assert!(!json!(leaked).to_string().contains(key));
    for master in [&leader, &standby] {
        let left = master.metric(EXPIRY).await - jiff::Timestamp::now().as_second().unsigned_abs();
        assert!((99 * 3600..=100 * 3600).contains(&left), "{left}");
    }
    assert!(
        !standby.process.log().contains("rotat"),
        "only the leader rotates"
    );

    host.write_features("still-here");
    let label = feature("still-here");
    cluster.until_label("n0", &label, Some("true")).await;
    assert!(!worker.log().contains("trying again"), "the stream broke");
    cluster.file("ca.crt", &new);
    host.oneshot(&standby).await.ok();
}

#[tokio::test]
async fn a_ca_is_rotated_when_it_is_due_even_across_a_restart() {
    let cluster = Cluster::acquire().await;
    let old = store_ca(&cluster, 3000).await;
    // The overlap is so long that the next master finds the rotation still under way.
    let mut first = Master::start(&cluster, &["--ca-overlap=8s"]).await;
    until("a second CA is published", async || {
        published(&cluster).await.matches("BEGIN").count() == 2
    })
    .await;
    first.process.terminate();
    first.process.exit_code().await;
    let midway = cluster.get(SECRET).await;
    assert_eq!(stored(&midway, "tls.crt"), old);

    // A master that does not support rotation would publish only the old CA.
    let only_old = json!({"data": {"ca.crt": old}});
    cluster.send("PATCH", CONFIG_MAP, only_old).await;
    let second = Master::start(&cluster, &[SHORT_OVERLAP]).await;
    let new = until_rotated(&cluster, &[&second], &old).await;
    assert_eq!(new, stored(&midway, "next.crt"));
}

#[tokio::test]
async fn an_existing_ca_secret_is_used_unchanged_and_damage_is_repaired() {
    let cluster = Cluster::acquire().await;
    let old = store_ca(&cluster, 400).await;
    let before = cluster.get(SECRET).await;
    let master = Master::start(&cluster, &[SHORT_OVERLAP]).await;
    let unrelated = rcgen::generate_simple_self_signed(["x".into()]).unwrap();
    let widened = json!({"data": {"ca.crt": old.clone() + &unrelated.cert.pem()}});
    for (method, body) in [
        ("DELETE", Value::Null),
        ("PATCH", json!({"data": {"ca.crt": "oops"}})),
        ("PATCH", widened),
    ] {
        cluster.send(method, CONFIG_MAP, body).await;
        until_equal("the ConfigMap", &old, async || published(&cluster).await).await;
    }
    assert_eq!(cluster.get(SECRET).await, before);

    let with_format = |format| json!({"metadata": {"annotations": {"nodemark.io/format": format}}});
    let marked = cluster.send("PATCH", SECRET, with_format("2")).await;
    master.process.until_logged("from a later release").await;
    assert_eq!(cluster.get(SECRET).await, marked);

    let key = unrelated.signing_key.serialize_pem();
    let mut theirs = json!({"metadata": {"annotations": null}, "stringData": {"tls.key": key}});
    theirs = cluster.send("PATCH", SECRET, theirs).await;
    master.process.until_logged("another certificate").await;
    assert_eq!(cluster.get(SECRET).await, theirs);

    let mut damage = with_format("1");
    damage["stringData"] = json!({"tls.key": unrelated.signing_key.serialize_pem()});
    cluster.send("PATCH", SECRET, damage).await;
    until_rotated(&cluster, &[&master], &old).await;
}

#[tokio::test]
async fn user_supplied_tls_files_are_reloaded_and_a_bad_one_is_ignored() {
    let cluster = Cluster::acquire().await;
    let [first, second] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["nodemark-master".into()]).unwrap());
    let (old, new) = (first.cert.pem(), second.cert.pem());
    let old_key = first.signing_key.serialize_pem();
    let flags = [
        SHORT_OVERLAP,
        "--tls-cert-file",
        &cluster.file("own.crt", &old),
        "--tls-key-file",
        &cluster.file("own.key", &old_key),
        "--tls-ca-file",
        &cluster.file("own-ca.crt", &(old_key.clone() + &old)),
    ];
    let master = Master::start(&cluster, &flags).await;
    master.until_metric("leader", 1).await;
    until_equal("the ConfigMap, with no key", &old, async || {
        published(&cluster).await
    })
    .await;

    let both = old.clone() + &new;
    cluster.file("own-ca.crt", &both.replace('\n', "\r\n"));
    until_equal("the ConfigMap", &both, async || published(&cluster).await).await;
    cluster.file("own.crt", &new);
    master.process.until_logged("belong together").await;
    assert!(is_trusted(&master, &old).await);
    cluster.file("own.key", &second.signing_key.serialize_pem());
    until("the new certificate is served", async || {
        is_trusted(&master, &new).await
    })
    .await;

    cluster.file("own-ca.crt", "");
    master.process.until_logged("holds no certificate").await;
    assert_eq!(published(&cluster).await, both);
}

#[tokio::test]
async fn a_standby_that_creates_a_new_ca_keeps_the_leaders_ca_published() {
    let cluster = Cluster::acquire().await;
    let old = store_ca(&cluster, 0).await;
    let leader = Master::start(&cluster, &[]).await;
    cluster.send("DELETE", SECRET, Value::Null).await;
    let standby = Master::start(&cluster, &[]).await;
    let bundle = published(&cluster).await;
    assert!(bundle.contains(&old));
    assert!(is_trusted(&leader, &bundle).await && is_trusted(&standby, &bundle).await);
    drop((leader, standby));
    store_ca(&cluster, 0).await;
}

#[tokio::test]
async fn invalid_ca_lifetimes_and_overlaps_are_refused() {
    let cluster = Cluster::acquire().await;
    for (flag, code, cause) in [
        ("--ca-overlap=0", 2, "a second or more"),
        ("--ca-lifetime=1y", 2, "720h"),
        ("--ca-lifetime=30m", 1, "four times --ca-overlap"),
    ] {
        let mut master = nodemark(&["master", flag]);
        let output = run(master.env("KUBECONFIG", cluster.kubeconfig())).await;
        output.fails(code, &[cause]);
    }
}
