//! Logins, tokens, redirects, mirrors and TLS: who is told what.

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::image::Credentials;
use crate::net::http::basic_auth;
use crate::net::http::testing::SelfSigned;
use crate::sys::clock::Timestamp;

fn secrets(registry: &str, logins: &[Value]) -> Credentials {
    let mut credentials = Credentials::default();
    for login in logins {
        credentials.add_docker_config(json!({"auths": {registry: login}}).to_string().as_bytes()).unwrap();
    }
    credentials
}

fn password(password: &str) -> Value {
    json!({"username": "me", "password": password})
}

fn is_me(request: &Request) -> bool {
    request.header("authorization") == Some(&basic_auth("me", "hunter2"))
}

fn behind_password(request: &Request, reply: Reply) -> Reply {
    if is_me(request) { reply } else { Reply::with(401, &[("WWW-Authenticate", "Basic realm=\"r\"")], b"") }
}

fn challenge(realm: &str) -> Reply {
    Reply::with(401, &[("WWW-Authenticate", &format!("Bearer realm=\"{realm}\",service=\"my registry\""))], b"")
}

fn saw_no_login(server: &Server) -> bool {
    let requests = server.requests();
    !requests.is_empty() && requests.iter().all(|request| request.header("authorization").is_none())
}

#[test]
fn a_token_is_fetched_anonymously_and_renewed_when_it_expires() {
    for field in ["token", "access_token"] {
        let issued = AtomicUsize::new(0);
        let tokens = Server::start(None, move |_| {
            Reply::with(
                200,
                &[],
                json!({field: issued.fetch_add(1, Ordering::SeqCst).to_string()}).to_string().as_bytes(),
            )
        });
        let (realm, spent) = (format!("http://{}/token?v=1", tokens.address()), AtomicUsize::new(0));
        // Each token is good for one request.
        let server = registry(&small_image(), move |request, reply| {
            if request.header("authorization") != Some(&format!("Bearer {}", spent.load(Ordering::SeqCst))) {
                return challenge(&realm);
            }
            spent.fetch_add(1, Ordering::SeqCst);
            reply
        });
        let bench = Bench::new();
        let image = bench.pull(&app(&server)).unwrap();
        let asked: Vec<String> = tokens.requests().into_iter().map(|request| request.target).collect();
        assert_eq!(asked, ["/token?v=1&service=my%20registry&scope=repository%3Ateam%2Fapp%3Apull"; 3]);
        assert!(saw_no_login(&tokens) && bench.images.usable_offline(&image, &Credentials::default()));
    }
}

#[test]
fn each_login_is_tried_once_and_a_wrong_one_stops() {
    let with_tokens = |request: &Request, reply| match request.header("authorization") {
        _ if request.target.starts_with("/token") => {
            let refreshes =
                String::from_utf8_lossy(&request.body).contains("grant_type=refresh_token&refresh_token=r%2B1");
            if is_me(request) || refreshes {
                Reply::with(200, &[], br#"{"token": "good"}"#)
            } else {
                Reply::with(401, &[], b"")
            }
        }
        Some("Bearer good") => reply,
        _ => challenge("/token"),
    };
    let (basic, bearer) = (registry(&small_image(), behind_password), registry(&small_image(), with_tokens));
    for server in [&basic, &bearer] {
        let wrong = secrets(&server.address(), &[password("wrong1"), password("wrong2")]);
        let failure = Bench::new().pull_as(&app(server), &wrong).unwrap_err();
        assert!(
            failure.to_string().contains("401") && !failure.to_string().contains("wrong") && !failure.is_unreachable()
        );
        assert_eq!(server.requests().len(), 3);
        Bench::new()
            .pull_as(&app(server), &secrets(&server.address(), &[password("wrong"), password("hunter2")]))
            .unwrap();
    }
    for login in [json!({"identitytoken": "r+1"}), json!({"registrytoken": "good"})] {
        Bench::new().pull_as(&app(&bearer), &secrets(&bearer.address(), &[login])).unwrap();
    }
}

#[test]
fn offline_use_needs_the_login_that_pulled_unless_it_was_the_nodes() {
    let (server, bench) = (registry(&small_image(), behind_password), Bench::new());
    let [right, wrong] = ["hunter2", "other"].map(|text| secrets(&server.address(), &[password(text)]));
    let image = bench.pull_as(&app(&server), &right).unwrap();
    assert!(!std::fs::read_to_string(&bench.stored("records")[0]).unwrap().contains("hunter2"));
    assert!(bench.pull(&app(&server)).is_err());
    let bench = bench.restarted("", |_, _| {});
    let usable = || [&right, &wrong, &Credentials::default()].map(|held| bench.images.usable_offline(&image, held));
    assert_eq!(usable(), [true, false, false]);

    let config = json!({"auths": {server.address(): password("hunter2")}});
    std::fs::write(bench.dirs.state.join("config.json"), config.to_string()).unwrap();
    bench.pull(&app(&server)).unwrap();
    assert_eq!(usable(), [true; 3]);
}

#[test]
fn a_login_follows_a_redirect_only_within_its_own_server() {
    let blobs = small_image();
    for (refuses, want) in [(false, "that all is well"), (true, "which gets no login")] {
        let other = registry(&blobs, move |_, reply| if refuses { challenge("/token") } else { reply });
        let elsewhere = other.address();
        let server = registry(&blobs, move |request, reply| {
            let redirect = |to: String| Reply::with(307, &[("Location", &to)], b"moved");
            let reply = match request.target.as_str() {
                path if path.starts_with("/v2/") => redirect(format!("/moved{path}")),
                path if path.contains("/blobs/") => redirect(format!("http://{elsewhere}{path}?signature=s3cret")),
                _ => reply,
            };
            behind_password(request, reply)
        });
        let pulled = Bench::new().pull_as(&app(&server), &secrets(&server.address(), &[password("hunter2")]));
        assert!(!format!("{pulled:?}").contains("s3cret"));
        assert_says(pulled, want);
        assert!(saw_no_login(&other));
    }
    let circle = Server::start(None, |_| Reply::with(302, &[("Location", "/again")], b""));
    assert_says(Bench::new().pull(&app(&circle)), "redirects more than 10 times");
}

#[test]
fn a_registry_behind_a_redirect_is_asked_as_a_guest() {
    for (public, want, requests) in [(true, "that all is well", 5), (false, "which gets no login", 3)] {
        let real = registry(&small_image(), move |request, reply| match request.header("authorization") {
            None if request.target.starts_with("/token") => Reply::with(200, &[], br#"{"token": "guest"}"#),
            Some("Bearer guest") if public => reply,
            _ => challenge("/token"),
        });
        let address = real.address();
        let vanity = Server::start(None, move |request| {
            let to = format!("http://{address}{}", request.target);
            behind_password(request, Reply::with(307, &[("Location", &to)], b""))
        });
        assert_says(Bench::new().pull_as(&app(&vanity), &secrets(&vanity.address(), &[password("hunter2")])), want);
        assert_eq!((real.requests().len(), real.requests().iter().any(is_me)), (requests, false));
        assert!(vanity.requests().iter().all(|request| request.header("authorization") != Some("Bearer guest")));
    }
}

/// Long tokens, answers to HEAD that state a length and send nothing, and blobs on a CDN that refuses a token.
#[test]
fn the_habits_of_public_registries_are_met() {
    const SIGNED: &str = "?Expires=1&Signature=a~b%2Fc+d__&filename=%22x%22;y";
    let (blobs, token) = (Blobs::image(&[noise(5000)]).indexed(), "t".repeat(8000));
    let (layer, digest) = (blobs.layer_digest(0), blobs.digest().to_owned());
    let cdn = registry(&blobs, move |request, reply| match range_start(request) {
        _ if request.header("authorization").is_some() || !request.target.ends_with(SIGNED) => {
            Reply::with(400, &[], b"")
        }
        None if request.target.contains(&layer) => Reply::Cut(truncated(reply, 1000)),
        _ => reply,
    });
    let address = cdn.address();
    let server = registry(&blobs, move |request, reply| {
        let authorized = request.header("authorization") == Some(&format!("Bearer {token}"));
        let head = |status: u16, header: &str| {
            Reply::Whole(format!("HTTP/1.1 {status} X\r\ncontent-length: 157\r\n{header}\r\n\r\n").into())
        };
        match (request.method.as_str(), request.target.as_str()) {
            (_, path) if path.starts_with("/token") => {
                let body = json!({"token": token, "access_token": token, "expires_in": 300}).to_string();
                let chunks = format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
                Reply::Whole(format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}").into())
            }
            ("HEAD", _) if authorized => head(200, &format!("docker-content-digest: {digest}")),
            ("HEAD", _) => head(401, r#"www-authenticate: Bearer realm="/token",scope="repository:team/app:pull""#),
            _ if !authorized => challenge("/token"),
            (_, path) if path.contains("/blobs/") => {
                Reply::with(302, &[("Location", &format!("http://{address}{path}{SIGNED}"))], b"<a>Found</a>")
            }
            _ => reply,
        }
    });
    let bench = Bench::new();
    let (image, asked) = (bench.pull(&app(&server)).unwrap(), server.requests().len());
    assert_eq!(cdn.requests().iter().map(range_start).collect::<Vec<_>>(), [None, None, Some(1000)]);
    assert_eq!(bench.pull(&app(&server)).unwrap(), image);
    let methods: Vec<_> = server.requests().split_off(asked).into_iter().map(|request| request.method).collect();
    assert_eq!(methods, ["HEAD", "GET", "HEAD"], "only the token is fetched again");
}

#[test]
fn a_tls_registry_cannot_send_a_password_or_a_tag_to_plain_http() {
    let (certificate, plain) = (SelfSigned::new("127.0.0.1", |_| {}), registry(&small_image(), |_, reply| reply));
    let url = format!("http://{}/1", plain.address());
    let server = Server::start(certificate.server(&[]), move |request| {
        if request.target.contains("/team/") { challenge(&url) } else { Reply::with(307, &[("Location", &url)], b"") }
    });
    let bench = Bench::new().restarted("configs: {'*': {tls: {insecure_skip_verify: true}}}", |_, _| {});
    let credentials = secrets(&server.address(), &[password("hunter2")]);
    assert_says(bench.pull_as(&app(&server), &credentials), "sent unencrypted");
    assert_says(bench.pull(&format!("{}/other:1", server.address())), "from HTTPS to plain HTTP");
    assert!(plain.requests().is_empty());
}

#[test]
fn mirrors_come_first_and_get_only_their_own_logins() {
    let (broken, guarded) =
        (Server::start(None, |_| Reply::with(404, &[], b"")), registry(&small_image(), behind_password));
    let origin = registry(&small_image(), behind_password);
    let credentials = secrets(&origin.address(), &[password("hunter2")]);
    let mirrors = format!(
        "mirrors: {{'{}': {{endpoint: ['{}', 'http://{}/v2/hub']}}}}",
        origin.address(),
        broken.address(),
        guarded.address()
    );

    let bench = Bench::new().restarted(&mirrors, |_, _| {});
    assert_says(bench.pull(&app(&origin)), &format!("mirror {}: http://{0} answered 404", broken.address()));
    bench.pull_as(&app(&origin), &credentials).unwrap();
    assert!(saw_no_login(&broken) && saw_no_login(&guarded));
    assert_eq!(guarded.requests()[0].target, format!("/v2/hub/team/app/manifests/1?ns=127.0.0.1%3A{}", origin.port));

    let asked = origin.requests().len();
    let login = format!("{mirrors}\nconfigs: {{'{}': {{auth: {}}}}}", guarded.address(), password("hunter2"));
    assert_eq!(Bench::new().restarted(&login, |_, _| {}).pull(&app(&origin)).unwrap().name, app(&origin));
    assert_eq!(origin.requests().len(), asked);
}

#[test]
fn a_private_authority_and_a_client_certificate_come_from_the_file_or_a_folder() {
    let ([own, client], blobs) = (["127.0.0.1", "node"].map(|name| SelfSigned::new(name, |_| {})), small_image());
    let server = Server::start(own.server(&[&client]), move |request| blobs.serve(request));
    let bench = Bench::new();
    let (folders, address) = (bench.dirs.state.join("certs.d"), server.address());
    std::fs::create_dir_all(folders.join(&address)).unwrap();
    for (name, text) in [("ca.crt", &own.certificate), ("node.cert", &client.certificate), ("node.key", &client.key)] {
        std::fs::write(folders.join(&address).join(name), text).unwrap();
    }
    assert_says(bench.pull(&app(&server)), "not from a trusted authority");

    let path = |name: &str| format!("certs.d/{address}/{name}");
    let tls = json!({"ca_file": path("ca.crt"), "cert_file": path("node.cert"), "key_file": path("node.key")});
    let bench = bench.restarted(&json!({"configs": {&address: {"tls": tls}}}).to_string(), |_, _| {});
    bench.pull(&app(&server)).unwrap();
    bench.restarted("", |settings, _| settings.certificate_dirs.push(folders)).pull(&app(&server)).unwrap();
}

#[test]
fn a_clock_in_the_past_is_named_and_the_pull_succeeds_once_the_time_has_come() {
    // A busy machine may miss the moment before the certificate's start, so each round allows it longer.
    for lead in [2, 8, 32] {
        let start = Timestamp::now().seconds + lead;
        let since_1970 = Duration::from_secs(start.try_into().unwrap());
        let own = SelfSigned::new("127.0.0.1", |it| it.not_before = rcgen::date_time_ymd(1970, 1, 1) + since_1970);
        let blobs = small_image();
        let server = Server::start(own.server(&[]), move |request| blobs.serve(request));
        let bench = Bench::new().restarted("configs: {'*': {tls: {ca_file: ca.crt}}}", |_, _| {});
        std::fs::write(bench.dirs.state.join("ca.crt"), &own.certificate).unwrap();
        let Err(failure) = bench.pull(&app(&server)) else {
            assert!(Timestamp::now().seconds >= start, "the certificate was accepted early");
            continue;
        };
        assert!(failure.is_unreachable() && failure.to_string().contains("this machine's clock"), "{failure}");
        while Timestamp::now().seconds < start {
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(listing(&bench.pull(&app(&server)).unwrap().layers[0]), "a=1");
        return;
    }
    panic!("no pull came before the certificate's start");
}
