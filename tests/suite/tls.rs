//! TLS from the control plane: credentials, providers, rotation and SPIFFE.

use std::path::Path;

use serde_json::{Value, json};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::client::server_config;
use crate::support::json::*;
use crate::support::*;

/// A server on mTLS whose identity and roots come from these `file_watcher` configurations.
async fn with_files(identity: Value, roots: Value) -> Rig {
    let providers = json!({
        "certificate_providers": {"identity": file_watcher(identity), "roots": file_watcher(roots)},
    });
    let bootstrap = Bootstrap::from_json(&bootstrap("127.0.0.1:1", providers).to_string()).unwrap();
    let setup = Setup {
        validator: Validator::builder().bootstrap(&bootstrap),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply_chain(ChainSpec::new("a").mtls_with_roots("identity", "roots"))
        .await;
    rig
}

async fn with_folder(folder: &Path, certificate: &Certificate) -> Rig {
    let files = write_certificate(folder, certificate);
    with_files(files.clone(), files).await
}

/// The server's certificate has `name` if this client accepts it.
fn expecting(rig: &Rig, client: &Certificate, name: &str) -> Dial {
    rig.dial().identity(client).server_name(name)
}

#[tokio::test]
async fn mtls_admits_only_current_certificates_from_the_trusted_root_and_tells_the_handler() {
    let rig = Rig::start().await;
    rig.apply_chain(ChainSpec::new("a").mtls("default")).await;
    let client = rig.dial_as(&[FRONTEND]).connect().await.unwrap();
    assert_eq!(client.ask("spiffe?").await, format!("Some({FRONTEND:?}) 1"));
    assert_eq!(client.ask("certs?").await, "Some(1)");
    assert_eq!(
        client.ask("addresses?").await,
        format!("{} {}", client.local, rig.address)
    );

    // None of these is exactly one valid SPIFFE ID.
    for names in [
        &[FRONTEND, "spiffe://other/id"][..],
        &["spiffe://cluster.local/a/../b"],
        &["spiffe://Upper/a"],
        &["https://a/b"],
    ] {
        let client = rig.dial_as(names).connect().await.unwrap();
        assert_eq!(client.ask("spiffe?").await, "None 1");
    }

    let roots = rig.authority.pem();
    let stranger = Authority::new().issue(&[FRONTEND]);
    assert!(rig.dial().is_refused().await);
    assert!(rig.dial().tls(roots, None).is_refused().await);
    let untrusted = rig
        .dial()
        .tls(roots, Some((stranger.pem(), stranger.key_pem())));
    assert!(untrusted.is_refused().await);
    let expired = rig.authority.issue_expired(&[FRONTEND]);
    assert!(rig.dial().identity(&expired).is_refused().await);
}

#[tokio::test]
async fn optional_client_certificate_must_verify_if_it_is_sent() {
    let rig = Rig::start().await;
    let optional = with(
        chain(json!({})),
        tls(json!({"validationContext": roots()}), json!({})),
    );
    rig.apply(resource(&listener(rig.address, json!([optional]))))
        .await;

    let stranger = Authority::new().issue(&[FRONTEND]);
    let anonymous = rig.dial().tls(rig.authority.pem(), None);
    let answer = anonymous.connect().await.unwrap().ask("spiffe?").await;
    assert_eq!(answer, "None 0");

    let identity = Some((stranger.pem(), stranger.key_pem()));
    let untrusted = rig.dial().tls(rig.authority.pem(), identity);
    assert!(untrusted.is_refused().await);

    rig.apply_chain(ChainSpec::new("a").tls("default")).await;
    let client = rig.dial_as(&[FRONTEND]).connect().await.unwrap();
    assert_eq!(client.ask("spiffe?").await, "None 0");
}

#[tokio::test]
async fn deprecated_provider_fields_work_alone_and_yield_to_the_current_ones() {
    let rig = Rig::start().await;
    let good = json!({"instanceName": "default"});
    let bad = json!({"instanceName": "unknown"});
    for common in [
        json!({
            "tlsCertificateProviderInstance": null,
            "tlsCertificateCertificateProviderInstance": good,
            "combinedValidationContext": {"validationContextCertificateProviderInstance": good},
        }),
        json!({"validationContextCertificateProviderInstance": good}),
        json!({
            "tlsCertificateCertificateProviderInstance": bad,
            "combinedValidationContext": {
                "defaultValidationContext": roots(),
                "validationContextCertificateProviderInstance": bad,
            },
        }),
    ] {
        let chain = with(
            chain(json!({})),
            tls(common, json!({"requireClientCertificate": true})),
        );
        rig.apply(resource(&listener(rig.address, json!([chain]))))
            .await;

        assert_eq!(
            rig.dial_as(&[FRONTEND]).code(&Call::unary()).await,
            Some(Code::Ok)
        );
        assert!(rig.dial().tls(rig.authority.pem(), None).is_refused().await);
    }
}

#[tokio::test]
async fn each_choice_of_credentials_serves_what_it_says() {
    let logs = Logs::capture();
    let own = Authority::new().issue(&["localhost", FRONTEND]);
    let config = || server_config(&own, Some(own.root_pem()));
    // Who gets in on a chain without TLS, and on one with it.
    for (credentials, expected) in [
        (Credentials::xds_only(), ["", "xds"]),
        (Credentials::xds_or_plaintext(), ["plain", "xds"]),
        (Credentials::xds_or_tls(config()), ["own", "xds"]),
        (
            Credentials::dangerous_always_plaintext(),
            ["plain", "plain"],
        ),
        (Credentials::dangerous_always_tls(config()), ["own", "own"]),
    ] {
        let setup = Setup {
            server: echo_server(credentials),
            ..Setup::default()
        };
        let rig = setup.start().await;
        let chains = [ChainSpec::new("a"), ChainSpec::new("a").mtls("default")];
        for (chain, expected) in chains.into_iter().zip(expected) {
            let only_frontend =
                RbacSpec::allow().policy("p", PolicySpec::any().principal(FRONTEND));
            rig.apply_chain(chain.rbac("authz", only_frontend)).await;

            for (kind, dial) in [
                ("plain", rig.dial()),
                ("own", rig.dial().identity(&own)),
                ("xds", rig.dial_as(&[FRONTEND])),
            ] {
                let code = if kind == "plain" {
                    Code::PermissionDenied
                } else {
                    Code::Ok
                };
                assert_eq!(
                    dial.code(&Call::unary()).await,
                    (kind == expected).then_some(code),
                    "{kind} for {expected:?}"
                );
            }
        }
    }
    assert_has(logs.text(), &["the server's credentials ignore that"]);
}

#[tokio::test]
async fn rotation_reaches_new_connections_and_one_caught_halfway_keeps_the_old_pair() {
    let logs = Logs::everything();
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::new();
    let first = authority.issue(&["first"]);
    let second = authority.issue(&["second"]);
    let rig = with_folder(folder.path(), &first).await;
    let mut earlier = expecting(&rig, &first, "first").connect().await.unwrap();

    let path = write(&folder, "cert.pem", second.pem());
    logs.wait_for("the private key does not belong to the certificate")
        .await;
    assert_has(logs.text(), &[&path]);
    assert!(!expecting(&rig, &first, "first").is_refused().await);

    write(&folder, "key.pem", second.key_pem());
    until(async || !expecting(&rig, &first, "second").is_refused().await).await;
    assert!(earlier.is_undisturbed().await);

    for line in second.key_pem().lines() {
        assert!(!logs.text().contains(line));
    }
}

#[tokio::test]
async fn kubernetes_symlink_swap_replaces_the_roots_and_no_session_outlives_them() {
    let folder = tempfile::tempdir().unwrap();
    let old = Authority::new().issue(&["localhost"]);
    let new = Authority::new().issue(&["localhost"]);
    let publish = |name: &str, certificate| {
        let version = folder.path().join(name);
        std::fs::create_dir(&version).unwrap();
        write_certificate(version, certificate);
        let staged = folder.path().join("..data_tmp");
        std::os::unix::fs::symlink(name, &staged).unwrap();
        std::fs::rename(staged, folder.path().join("..data")).unwrap();
    };
    publish("..1", &old);
    let link = |name: &str| {
        let path = folder.path().join(name);
        std::os::unix::fs::symlink(format!("..data/{name}"), &path).unwrap();
        path
    };
    let files = json!({
        "certificate_file": link("cert.pem"),
        "private_key_file": link("key.pem"),
        "ca_certificate_file": link("ca.pem"),
        "refresh_interval": "0.02s",
    });
    let rig = with_files(files.clone(), files).await;

    let former = rig.dial().tls(
        &[old.root_pem(), new.root_pem()].concat(),
        Some((old.pem(), old.key_pem())),
    );
    let connector =
        tokio_rustls::TlsConnector::from(std::sync::Arc::new(former.tls.clone().unwrap()));
    assert_eq!(former.code(&Call::unary()).await, Some(Code::Ok));
    let again = connector
        .connect("localhost".try_into().unwrap(), former.tcp().await.unwrap())
        .await
        .unwrap();
    assert_eq!(
        again.get_ref().1.handshake_kind(),
        Some(rustls::HandshakeKind::Full)
    );

    publish("..2", &new);
    until(async || !rig.dial().identity(&new).is_refused().await).await;
    assert!(former.is_refused().await);
}

#[tokio::test]
async fn missing_files_are_reported_and_awaited_and_never_mean_the_fallback() {
    let logs = Logs::capture();
    let folder = tempfile::tempdir().unwrap();
    let certificate = Authority::new().issue(&["localhost"]);
    let files = with(
        write_certificate(&folder, &certificate),
        json!({"refresh_interval": "900s"}),
    );
    std::fs::remove_file(folder.path().join("cert.pem")).unwrap();
    let rig = with_files(files.clone(), files).await;
    logs.wait_for("cert.pem: No such file").await;

    let plain = rig.dial();
    let (is_refused, ()) = tokio::join!(plain.is_refused(), async {
        until(async || rig.handle.stats().connections.open == 1).await;
        // Past the default handshake timeout of two minutes.
        skip(121 * SECOND).await;
    });
    assert!(is_refused);
    assert_has(
        logs.text(),
        &["timed out waiting for the certificate provider"],
    );

    write_certificate(&folder, &certificate);
    assert_eq!(
        rig.dial().identity(&certificate).code(&Call::unary()).await,
        Some(Code::Ok)
    );
    assert_eq!(logs.count("No such file"), 1);
}

#[tokio::test]
async fn expired_certificate_is_reported_with_its_path_and_in_the_counters() {
    let logs = Logs::capture();
    let folder = tempfile::tempdir().unwrap();
    let expired = Authority::new().issue_expired(&["localhost"]);
    let rig = with_folder(folder.path(), &expired).await;

    logs.wait_for("cert.pem: the certificate expired at 2001-01-01")
        .await;
    // 2001-01-01 in Unix time.
    assert_eq!(
        rig.handle.stats().certificate_expiry["identity"],
        std::time::UNIX_EPOCH + 978_307_200 * SECOND
    );
}

#[tokio::test]
async fn provider_may_hold_only_an_identity_or_only_roots_and_fails_the_other_role() {
    let logs = Logs::capture();
    let folder = tempfile::tempdir().unwrap();
    let certificate = Authority::new().issue(&["localhost"]);
    let files = write_certificate(&folder, &certificate);
    let only_identity = with(files.clone(), json!({"ca_certificate_file": null}));
    let only_roots = json!({"ca_certificate_file": files["ca_certificate_file"]});
    let rig = with_files(only_identity, only_roots).await;
    assert_eq!(
        rig.dial().identity(&certificate).code(&Call::unary()).await,
        Some(Code::Ok)
    );

    for instance in ["identity", "roots"] {
        rig.apply_chain(ChainSpec::new("a").mtls(instance)).await;
        assert!(rig.dial().identity(&certificate).is_refused().await);
        assert!(rig.dial().is_refused().await);
    }
    assert_has(
        logs.text(),
        &[
            "\"identity\": it has neither ca_certificate_file",
            "\"roots\": it has no certificate_file",
        ],
    );
}

#[tokio::test]
async fn keys_load_in_every_form_and_as_people_save_them() {
    let folder = tempfile::tempdir().unwrap();
    let client = Authority::new().issue(&[]);
    let read =
        |name: &str| std::fs::read_to_string(format!("tests/fixtures/keys/{name}.pem")).unwrap();
    for (certificate, key) in [
        ("rsa-cert", "rsa-pkcs1"),
        ("rsa-cert", "rsa-pkcs8"),
        ("ec-cert", "ec-sec1"),
    ] {
        let indented = read(key)
            .replace('\n', " \n  ")
            .replacen("-----BEGIN", "  -----BEGIN", 1)
            .into_bytes();
        for saved in as_people_save(&read(key)).into_iter().chain([indented]) {
            let files = json!({
                "certificate_file": write(&folder, "c", read(certificate)),
                "private_key_file": write(&folder, "k", saved),
            });
            let roots = json!({"ca_certificate_file": write(&folder, "r", client.root_pem())});
            let rig = with_files(files, roots).await;
            let identity = Some((client.pem(), client.key_pem()));
            let dial = rig.dial().tls(&read(certificate), identity);
            assert!(!dial.is_refused().await, "{key}");
        }
    }

    let error = Identity::from_pem(&read("rsa-cert"), &read("rsa-cert")).unwrap_err();
    assert_has(error, &["no unencrypted PKCS#1, PKCS#8 or SEC1"]);
    let error = Roots::from_pem(&read("rsa-cert")[..200]).unwrap_err();
    assert_has(error, &["no END line"]);
}

fn bundle(authority: &Authority) -> Value {
    let der: String = authority
        .pem()
        .lines()
        .filter(|line| !line.starts_with('-'))
        .collect();
    json!({
        "spiffe_sequence": 1,
        "keys": [{"kty": "EC", "use": "jwt-svid"}, {"kty": "EC", "use": "x509-svid", "x5c": [der]}],
    })
}

#[tokio::test]
async fn spiffe_bundle_map_trusts_each_root_for_its_own_domain_only() {
    let logs = Logs::capture();
    let folder = tempfile::tempdir().unwrap();
    let red = Authority::new();
    let blue = Authority::new();
    let server = Authority::new();
    let map = |domains: Value| {
        let text = json!({"trust_domains": domains}).to_string();
        write(&folder, "map.json", text)
    };
    let map_file = map(json!({"red": bundle(&red), "blue": bundle(&blue)}));
    let files = json!({"spiffe_trust_bundle_map_file": map_file});
    let files = with(
        write_certificate(&folder, &server.issue(&["localhost"])),
        files,
    );
    let rig = with_files(files.clone(), files).await;

    let admits = async |authority: &Authority, names: &[&str]| {
        let client = authority.issue(names);
        let identity = Some((client.pem(), client.key_pem()));
        !rig.dial().tls(server.pem(), identity).is_refused().await
    };
    assert!(admits(&red, &["spiffe://red/a"]).await);
    assert!(admits(&blue, &["spiffe://blue/a", "dns"]).await);
    for (authority, names) in [
        (&blue, &["spiffe://red/a"][..]),
        (&red, &["spiffe://green/a"]),
        (&red, &["red"]),
        (&red, &["spiffe://red"]),
        (&red, &["spiffe://red/a", "spiffe://red/b"]),
        (&server, &["spiffe://red/a"]),
    ] {
        assert!(!admits(authority, names).await, "{names:?}");
    }

    map(json!({
        "blue": bundle(&blue),
        "red": {"keys": [{"kty": "EC", "use": "x509-svid", "x5c": []}]},
    }));
    logs.wait_for("trust_domains.red.keys[0]: x5c must hold exactly one")
        .await;
    assert!(admits(&red, &["spiffe://red/a"]).await);

    map(json!({}));
    until(async || !admits(&red, &["spiffe://red/a"]).await).await;

    for (text, cause) in [
        ("{}", "trust_domains"),
        (
            r#"{"trust_domains": {"A B": {"keys": []}}}"#,
            "not a trust domain",
        ),
        (
            r#"{"trust_domains": {"a": {"keys": []}, "a": {"keys": []}}}"#,
            "twice",
        ),
    ] {
        assert_has(Roots::from_spiffe_bundle_map(text).unwrap_err(), &[cause]);
    }
}

struct Vault(WatchSender<Identity>);

impl CertificateProvider for Vault {
    fn identity(&self, _: &str) -> Watch<Identity> {
        self.0.subscribe()
    }
}

#[tokio::test]
async fn users_provider_is_awaited_rotates_and_can_withdraw_its_certificate() {
    let vault = WatchSender::new();
    let authority = Authority::new();
    let setup = Setup {
        validator: Validator::builder().certificate_provider("vault", Vault(vault.clone())),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply_chain(ChainSpec::new("a").tls("vault")).await;

    for name in ["first", "second"] {
        let certificate = authority.issue(&[name]);
        let dial = rig.dial().tls(authority.pem(), None).server_name(name);
        let ((), chain) = tokio::join!(biased; async {
            // The first connection is accepted while the provider has nothing.
            until(async || rig.handle.stats().connections.accepted > 0).await;
            vault.send(Identity::from_pem(certificate.pem(), certificate.key_pem()).unwrap())
        }, dial.chain());
        assert_eq!(chain.as_deref(), Some("a"));
    }

    vault.fail(Error::new(ErrorKind::Certificate, "revoked"));
    let secure = rig.dial().tls(authority.pem(), None).server_name("second");
    assert!(secure.is_refused().await);
    assert!(rig.dial().is_refused().await);
}
