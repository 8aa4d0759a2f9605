// The peers benchmark adds this file to a copy of grpc-go's internal/xds/server.
package server

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"testing"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listener "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// TestLookupCost prints the nanoseconds that one lookup takes among $CHAINS chains.
func TestLookupCost(t *testing.T) {
	count, err := strconv.Atoi(os.Getenv("CHAINS"))
	if err != nil {
		t.Fatal(err)
	}
	filter := &listener.Filter{}
	if err := protojson.Unmarshal([]byte(`{"name": "hcm", "typedConfig": {
		"@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
		"routeConfig": {"virtualHosts": [{"domains": ["*"], "routes": [{"match": {"prefix": "/"}, "nonForwardingAction": {}}]}]},
		"httpFilters": [{"name": "router", "typedConfig": {"@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"}}]
	}}`), filter); err != nil {
		t.Fatal(err)
	}
	host := func(n int) netip.Addr {
		return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, uint32(0x0a000000+2*n))))
	}
	resource := &listener.Listener{}
	for n := range count {
		source := &core.CidrRange{AddressPrefix: host(n).String(), PrefixLen: wrapperspb.UInt32(32)}
		resource.FilterChains = append(resource.FilterChains, &listener.FilterChain{
			FilterChainMatch: &listener.FilterChainMatch{SourcePrefixRanges: []*core.CidrRange{source}},
			Filters:          []*listener.Filter{filter},
		})
	}
	manager := newFilterChainManagerForTesting(t, resource)
	connections := make([]lookupParams, 4096)
	for i := range connections {
		connections[i] = lookupParams{dstAddr: netip.MustParseAddr("127.0.0.1"), srcAddr: host(rand.IntN(count)), srcPort: 40000}
	}
	result := testing.Benchmark(func(b *testing.B) {
		for i := range b.N {
			if _, err := manager.lookup(connections[i%len(connections)]); err != nil {
				panic(err)
			}
		}
	})
	fmt.Println(float64(result.T.Nanoseconds()) / float64(result.N))
}
