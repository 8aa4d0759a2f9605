// Package echo is grpc.examples.echo.Echo, written out so that nobody needs protoc.
// Its messages have the same encoding as google.protobuf.StringValue.
package echo

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// The paths of the two methods.
const (
	Unary     = "/grpc.examples.echo.Echo/UnaryEcho"
	Streaming = "/grpc.examples.echo.Echo/BidirectionalStreamingEcho"
)

// Service needs no implementation value.
var Service = grpc.ServiceDesc{
	ServiceName: "grpc.examples.echo.Echo",
	HandlerType: (*any)(nil),
	Methods:     []grpc.MethodDesc{{MethodName: "UnaryEcho", Handler: unary}},
	Streams: []grpc.StreamDesc{
		{StreamName: "BidirectionalStreamingEcho", Handler: streaming, ServerStreams: true, ClientStreams: true},
	},
}

func unary(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
	message := &wrapperspb.StringValue{}
	if err := decode(message); err != nil {
		return nil, err
	}
	if intercept == nil {
		return message, nil
	}
	reply := func(_ context.Context, request any) (any, error) { return request, nil }
	return intercept(ctx, message, &grpc.UnaryServerInfo{FullMethod: Unary}, reply)
}

func streaming(_ any, stream grpc.ServerStream) error {
	for {
		message := &wrapperspb.StringValue{}
		if err := stream.RecvMsg(message); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.SendMsg(message); err != nil {
			return err
		}
	}
}
