//! `explain`: what a server would do with one call.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use http::header::{CONTENT_TYPE, HOST};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use xds_listener::Listener;
use xds_listener::tooling::{self, Accepted, Explanation, Probe, Verdict};

use crate::Result;
use crate::check::{Files, Judged, judge_files, repeated_routes, valid_routes};
use crate::output::{self, Table, Tone};

/// Shows which chain, virtual host, route and policy a call would meet
///
/// Exits with 0 whatever the verdict, and with 2 if the input cannot be read.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  xds-listener explain listener.yaml --from 10.0.0.7:40000 --to 10.0.0.1:50051 \\\n    \
    --method /shop.Cart/Add --principal spiffe://cluster.local/ns/shop/sa/frontend"
)]
pub(crate) struct Args {
    /// Resources in proto JSON or YAML, a static Envoy configuration, or an admin or CSDS dump
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The client's address
    #[arg(long, value_name = "IP:PORT")]
    from: SocketAddr,
    /// The address that it connects to
    #[arg(long, value_name = "IP:PORT")]
    to: SocketAddr,
    /// The request's path
    #[arg(long, value_name = "/pkg.Service/Method", default_value = "/")]
    method: String,
    /// The request's :authority [default: the address of --to]
    #[arg(long, value_name = "HOST")]
    authority: Option<Authority>,
    /// A request header. May be repeated
    #[arg(long, value_name = "NAME:VALUE", value_parser = parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// The client uses TLS, with a trusted certificate for this URI. Istio's DOMAIN/ns/NS/sa/NAME will do
    #[arg(long, value_name = "URI", value_parser = parse_principal)]
    principal: Option<String>,
    /// Accept the tls_inspector listener filter, as a server with that option does
    #[arg(long)]
    tls_inspector: bool,
    /// The client uses TLS, with this server name
    #[arg(long, value_name = "NAME", requires = "tls_inspector")]
    sni: Option<String>,
    /// The client uses TLS, and offers these protocols [default with TLS: h2]
    #[arg(
        long,
        value_name = "PROTOCOL",
        value_delimiter = ',',
        requires = "tls_inspector"
    )]
    alpn: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// An Istio policy leaves the scheme out of a SPIFFE ID, and the certificate has it.
fn parse_principal(text: &str) -> Result<String> {
    let segments: Vec<_> = text.split('/').collect();
    match segments[..] {
        [_domain, "ns", _, "sa", _] => Ok(format!("spiffe://{text}")),
        _ => Ok(text.to_owned()),
    }
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').ok_or("write it as NAME:VALUE")?;
    if name.is_empty() || name.trim().eq_ignore_ascii_case(HOST.as_str()) {
        return Err("use --authority or --method for the host and for pseudo-headers".into());
    }
    Ok((
        name.trim().parse()?,
        HeaderValue::from_bytes(value.trim().as_bytes())?,
    ))
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if !args.method.starts_with('/') {
        return Err("--method must start with a slash, as in /pkg.Service/Method".into());
    }
    let authority = args
        .authority
        .map_or_else(|| args.to.to_string(), |authority| authority.to_string());
    let uri = Uri::builder()
        .scheme(if args.principal.is_some() {
            "https"
        } else {
            "http"
        })
        .authority(authority);
    let uri = uri
        .path_and_query(args.method)
        .build()
        .map_err(|cause| format!("--method: {cause}"))?;
    let mut headers = HeaderMap::new();
    args.header
        .into_iter()
        .for_each(|(name, value)| _ = headers.append(name, value));
    headers
        .entry(CONTENT_TYPE)
        .or_insert(HeaderValue::from_static("application/grpc"));
    let probe = Probe {
        from: args.from,
        to: args.to,
        uri,
        headers,
        principal: args.principal,
        sni: args.sni,
        alpn: args.alpn,
    };

    let Files { judged, .. } =
        judge_files(&args.files, &tooling::validator(None, args.tls_inspector))?;
    let routes = valid_routes(&judged);
    if let Some(problem) = repeated_routes(&routes) {
        return Err(problem.into());
    }
    let explanation = match listener_at(&judged, args.to)? {
        Ok(listener) => tooling::explain(listener, &routes, &probe),
        Err(reason) => Explanation::closed(reason),
    };
    if args.json {
        output::print_json(&explanation)?;
    } else {
        print_table(&explanation)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The Listener whose socket would take a connection to `to`, or why nothing would be served there.
fn listener_at(
    judged: &[Judged],
    to: SocketAddr,
) -> Result<std::result::Result<&Listener, String>> {
    let (mut fitting, mut reasons) = (Vec::new(), Vec::new());
    for Judged {
        resource, verdict, ..
    } in judged
    {
        match verdict {
            Ok(Accepted::Listener(listener)) => match tooling::address_of(listener) {
                Some(address) if takes(address, to) => fitting.push(listener),
                Some(address) => reasons.push(format!(
                    "Listener {:?} is for {address}, not {to}",
                    listener.name()
                )),
                None => reasons.push(format!(
                    "Listener {:?} has no server address",
                    listener.name()
                )),
            },
            Err(error) if output::short_type(resource.type_url()) == "Listener" => {
                reasons.push(format!(
                    "Listener {:?} would be rejected: {error}",
                    resource.name()
                ));
            }
            _ => {}
        }
    }
    match fitting[..] {
        [only] => Ok(Ok(only)),
        [] if reasons.is_empty() => Err("the files hold no Listener".into()),
        [] => Ok(Err(reasons.join("; "))),
        _ => Err(format!("several Listeners are for {to}; give the files of one server").into()),
    }
}

fn takes(bound: SocketAddr, to: SocketAddr) -> bool {
    let (ip, wanted) = (bound.ip().to_canonical(), to.ip().to_canonical());
    [0, to.port()].contains(&bound.port())
        && (ip == wanted || (ip.is_unspecified() && (ip.is_ipv6() || wanted.is_ipv4())))
}

fn print_table(explanation: &Explanation) -> std::io::Result<()> {
    let mut table = Table::default();
    for chain in &explanation.chains {
        let fate = match &chain.lost_at {
            _ if chain.wins => "wins".to_owned(),
            Some(step) => format!("loses at {step}"),
            None => "is not needed".to_owned(),
        };
        table.row(
            if chain.wins { Tone::Good } else { Tone::Plain },
            &["chain", &format!("{} {:?}", chain.field, chain.name), &fate],
        );
    }
    explanation
        .virtual_host
        .iter()
        .for_each(|host| table.row(Tone::Plain, &["virtual host", host]));
    explanation
        .route
        .iter()
        .for_each(|route| table.row(Tone::Plain, &["route", route]));
    for filter in &explanation.filters {
        let matched = filter
            .policy
            .as_ref()
            .map_or("no policy matches".into(), |name| {
                format!("policy {name:?} matches")
            });
        let (tone, effect) = if filter.allowed {
            (Tone::Plain, "passes")
        } else {
            (Tone::Bad, "denies")
        };
        table.row(
            tone,
            &[
                "filter",
                &filter.filter,
                &format!("{effect}: {} rules, {matched}", filter.action),
            ],
        );
        for miss in &filter.near_misses {
            let needs = format!("needs {}", miss.failed.join("; "));
            table.row(Tone::Plain, &["  no match", &miss.policy, &needs]);
        }
    }
    if explanation.is_random {
        table.row(
            Tone::Doubtful,
            &[
                "note",
                "a route has a runtime_fraction, so calls may differ",
            ],
        );
    }
    let (tone, verdict) = match explanation.verdict {
        Verdict::Allowed => (Tone::Good, "allowed"),
        Verdict::Denied => (Tone::Bad, "denied"),
        Verdict::Unavailable => (Tone::Bad, "unavailable"),
        Verdict::Refused => (Tone::Bad, "refused"),
        Verdict::Closed => (Tone::Bad, "closed"),
    };
    table.row(
        tone,
        &["verdict", &format!("{verdict}: {}", explanation.reason)],
    );
    table.print()
}
