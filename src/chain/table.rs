//! The compiled table and its lookup.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::ranges::Ranges;
use super::{MatchStep, RAW_BUFFER, transport_protocol};
use crate::peer::{Addresses, Hello};

#[derive(Debug)]
pub(crate) struct Table {
    pub(super) nodes: Vec<Node>,
    pub(super) root: Next,
}

/// Where an edge leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    Miss,
    Chain(u32),
    Node(u32),
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) step: MatchStep,
    pub(super) edges: Edges,
    /// For the chains that leave this step unset. Ranges have it filled into their gaps.
    pub(super) otherwise: Next,
}

#[derive(Debug)]
pub(super) enum Edges {
    None,
    Ranges {
        v4: Ranges<u32, 16>,
        v6: Ranges<u128, 4>,
    },
    /// Sorted. The key is a port, or 1 for "same IP or loopback" and 0 for "external".
    Numbers(Box<[(u32, Next)]>),
    /// The names are shared, since one chain can be in many nodes.
    Names {
        exact: HashMap<Arc<str>, Next>,
        wildcards: HashMap<Wildcard, Next>,
    },
}

/// A server name that starts with `*`. It is looked up by what follows that.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Wildcard(pub(super) Arc<str>);

impl Borrow<str> for Wildcard {
    fn borrow(&self) -> &str {
        self.0.strip_prefix('*').unwrap_or(&self.0)
    }
}

// `Borrow` requires that it hashes as the borrowed form does.
impl Hash for Wildcard {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Borrow::<str>::borrow(self).hash(state);
    }
}

impl Table {
    /// The index of the chain that matches, or the step that removed the last candidate.
    #[inline]
    pub(crate) fn lookup(
        &self,
        addresses: &Addresses,
        hello: Option<&Hello>,
    ) -> Result<usize, MatchStep> {
        let mut next = self.root;
        let mut step = MatchStep::DestinationPort;
        loop {
            match next {
                Next::Miss => return Err(step),
                Next::Chain(chain) => return Ok(chain as usize),
                Next::Node(index) => {
                    let node = &self.nodes[index as usize];
                    step = node.step;
                    next = node.follow(addresses, hello).unwrap_or(node.otherwise);
                }
            }
        }
    }

    /// Which of `count` chains some path through the table leads to.
    pub(crate) fn reachable(&self, count: usize, inspects_tls: bool) -> Vec<bool> {
        let mut chains = vec![false; count];
        let mut visited = vec![false; self.nodes.len()];
        let mut open = vec![self.root];
        while let Some(next) = open.pop() {
            match next {
                Next::Chain(chain) => chains[chain as usize] = true,
                Next::Node(index) if !visited[index as usize] => {
                    visited[index as usize] = true;
                    self.nodes[index as usize].push_successors(inspects_tls, &mut open);
                }
                Next::Node(_) | Next::Miss => {}
            }
        }
        chains
    }
}

impl Node {
    #[inline]
    fn follow(&self, addresses: &Addresses, hello: Option<&Hello>) -> Option<Next> {
        match &self.edges {
            Edges::None => None,
            Edges::Ranges { v4, v6 } => {
                let ip = if self.step == MatchStep::Destination {
                    addresses.local_ip()
                } else {
                    addresses.remote_ip()
                };
                match ip {
                    IpAddr::V4(ip) => v4.get(ip.to_bits()),
                    IpAddr::V6(ip) => v6.get(ip.to_bits()),
                }
            }
            Edges::Numbers(edges) => {
                let key = match self.step {
                    MatchStep::SourcePort => addresses.remote.port().into(),
                    _ => addresses.is_same_ip_or_loopback().into(),
                };
                let at = edges.binary_search_by_key(&key, |edge| edge.0).ok()?;
                Some(edges[at].1)
            }
            Edges::Names { exact, wildcards } => match self.step {
                MatchStep::TransportProtocol => exact.get(transport_protocol(hello)).copied(),
                MatchStep::ServerName => {
                    let name = hello?.server_name.as_deref()?;
                    if let Some(&next) = exact.get(name) {
                        return Some(next);
                    }
                    // From the left, so that the longest wildcard wins. A `*` cannot stand for
                    // nothing.
                    let mut dots = name.match_indices('.').filter(|(at, _)| *at > 0);
                    dots.find_map(|(at, _)| wildcards.get(&name[at..])).copied()
                }
                _ => {
                    let mut offered = hello?.protocols.iter();
                    offered
                        .find_map(|protocol| exact.get(protocol.as_str()))
                        .copied()
                }
            },
        }
    }

    fn push_successors(&self, inspects_tls: bool, open: &mut Vec<Next>) {
        match &self.edges {
            Edges::Ranges { v4, v6 } => {
                for targets in [v4.targets(), v6.targets()] {
                    if targets.is_empty() {
                        open.push(self.otherwise);
                    } else {
                        open.extend(targets);
                    }
                }
            }
            Edges::Numbers(edges) => {
                open.extend(edges.iter().map(|edge| edge.1));
                // Every connection has one of the two source types.
                let is_exhaustive = self.step == MatchStep::SourceType && edges.len() == 2;
                if !is_exhaustive {
                    open.push(self.otherwise);
                }
            }
            Edges::Names { exact, .. } if self.step == MatchStep::TransportProtocol => {
                let target_of = |name: &str| exact.get(name).copied().unwrap_or(self.otherwise);
                open.push(target_of(RAW_BUFFER));
                if inspects_tls {
                    open.push(target_of("tls"));
                }
            }
            Edges::Names { exact, wildcards } if inspects_tls => {
                open.extend(exact.values());
                open.extend(wildcards.values());
                open.push(self.otherwise);
            }
            Edges::Names { .. } | Edges::None => open.push(self.otherwise),
        }
    }
}
