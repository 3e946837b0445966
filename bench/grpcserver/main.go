// Command grpcserver is an ordinary grpc-go server for `tailor bench accuracy`. Its health check does the
// bench service's work. It is a program of its own so that tailor need not carry gRPC.
package main

import (
	"context"
	"flag"
	"log"
	"net"

	"google.golang.org/grpc"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"tailor/bench/workload"
)

type checker struct {
	health.UnimplementedHealthServer
	service workload.Service
}

func (c checker) Check(context.Context, *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	c.service.Handle()
	return &health.HealthCheckResponse{Status: health.HealthCheckResponse_SERVING}, nil
}

func main() {
	port := flag.Int("port", 7071, "TCP port on 127.0.0.1")
	steps := flag.Int("steps", 0, "mean steps of a request, as in tailor bench serve")
	flag.Parse()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: *port})
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	health.RegisterHealthServer(server, checker{service: workload.Service{
		Set: workload.NewWorkingSet(workload.DefaultWorkingSet), Steps: *steps, Spread: workload.DefaultSpread,
	}})
	log.Fatal(server.Serve(listener))
}
