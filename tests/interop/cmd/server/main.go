// Command server is examples/echo_server.rs on grpc-go.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"os/signal"
	"syscall"

	status "github.com/envoyproxy/go-control-plane/envoy/service/status/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	xdscredentials "google.golang.org/grpc/credentials/xds"
	"google.golang.org/grpc/xds"
	"google.golang.org/grpc/xds/csds"

	"xds-listener/interop/echo"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	listen := flag.String("listen", "", "the IPv4 address that xDS manages")
	admin := flag.String("admin", "", "a plain port for CSDS")
	useXDS := flag.Bool("xds-credentials", false, "take TLS settings from the control plane")
	flag.Parse()

	credentials := insecure.NewCredentials()
	if *useXDS {
		credentials = must(xdscredentials.NewServerCredentials(xdscredentials.ServerOptions{FallbackCreds: credentials}))
	}
	server := must(xds.NewGRPCServer(grpc.Creds(credentials)))
	server.RegisterService(&echo.Service, nil)

	if *admin != "" {
		plain := grpc.NewServer()
		status.RegisterClientStatusDiscoveryServiceServer(plain, must(csds.NewClientStatusDiscoveryServer()))
		go plain.Serve(must(net.Listen("tcp4", *admin)))
	}
	stopping, cancel := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer cancel()
	context.AfterFunc(stopping, server.GracefulStop)
	if err := server.Serve(must(net.Listen("tcp4", *listen))); err != nil {
		log.Fatal(err)
	}
}
